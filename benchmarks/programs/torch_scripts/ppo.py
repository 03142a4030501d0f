"""PPO with torch.distributions: a rollout of 32 steps in 4 environments, then 4 updates."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (3, 1)
        )

    def act(self, state, action=None):
        policy = Categorical(logits=self.actor(state), validate_args=False)
        if action is None:
            action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), self.critic(state).reshape(-1)


agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), 3e-4, fused=True)


def batch(number):
    return (rng.standard_normal((4, 4), "float32"),)


def choose(state):
    with torch.no_grad():
        return agent.act(state)


def update(states, actions, old, rewards):
    _, new, entropy, value = agent.act(states, actions)
    advantage, ratio = rewards - value.detach(), (new - old).exp()
    gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
    loss = -gain.mean() + 0.5 * F.mse_loss(value, rewards) - 0.01 * entropy.mean()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def step(state):
    rows = []
    for _ in range(32):
        action, log_prob, _, _ = choose(torch.from_numpy(state))
        after = (0.9 * np.roll(state, 1, 1) + 0.1 * (action.numpy()[:, None] - 1)).astype("float32")
        rows.append((state, action.numpy(), log_prob.numpy(), -np.square(after).mean(1)))
        state = after
    data = [torch.from_numpy(np.concatenate(column)) for column in zip(*rows)]
    for _ in range(4):
        loss = update(*data)
    return loss
