"""PPO with paddle.distribution: a rollout of 32 steps in 4 environments, then 4 updates."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distribution import Categorical

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 800


class Agent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (3, 1)
        )

    def act(self, state, action=None):
        policy = Categorical(F.softmax(self.actor(state)))
        if action is None:
            action = policy.sample([1]).reshape([-1, 1])
        return (
            action,
            policy.log_prob(action).reshape([-1]),
            policy.entropy(),
            self.critic(state).reshape([-1]),
        )


agent = Agent()
optimizer = paddle.optimizer.Adam(
    3e-4, parameters=agent.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5)
)


def batch(number):
    return (rng.standard_normal((4, 4), "float32"),)


def choose(state):
    with paddle.no_grad():
        return agent.act(state)


def update(states, actions, old, rewards):
    _, new, entropy, value = agent.act(states, actions)
    advantage, ratio = rewards - value.detach(), (new - old).exp()
    gain = paddle.minimum(advantage * ratio, advantage * ratio.clip(0.8, 1.2))
    loss = -gain.mean() + 0.5 * F.mse_loss(value, rewards) - 0.01 * entropy.mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def step(state):
    rows = []
    for _ in range(32):
        action, log_prob, _, _ = choose(paddle.to_tensor(state))
        after = (0.9 * np.roll(state, 1, 1) + 0.1 * (action.numpy() - 1)).astype("float32")
        rows.append((state, action.numpy(), log_prob.numpy(), -np.square(after).mean(1)))
        state = after
    data = [paddle.to_tensor(np.concatenate(column)) for column in zip(*rows)]
    for _ in range(4):
        loss = update(*data)
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
