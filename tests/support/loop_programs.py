"""Models with a Python loop over time, as users write them. Each takes [batch, time, width]."""

import paddle
import paddle.nn.functional as F
from paddle import nn


class HandWrittenGRU(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.from_x, self.from_h = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, x):
        h, outs = paddle.zeros([x.shape[0], self.width]), []
        for t in range(x.shape[1]):
            xr, xz, xn = self.from_x(x[:, t]).chunk(3, -1)
            hr, hz, hn = self.from_h(h).chunk(3, -1)
            r, z = F.sigmoid(xr + hr), F.sigmoid(xz + hz)
            h = (1 - z) * paddle.tanh(xn + r * hn) + z * h
            outs.append(h)
        return paddle.stack(outs, 1).square().mean()


class CellInRNN(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.rnn = nn.BiRNN(nn.LSTMCell(width, width), nn.LSTMCell(width, width))

    def forward(self, x):
        lengths = (x[:, :, 0] > -1).astype("int64").sum(1).clip(min=1)
        out, ((h, c), _) = self.rnn(x, sequence_length=lengths)
        return out.square().mean() + (h * c).mean()


class AttentionDecoder(nn.Layer):
    def __init__(self, width, words=50):
        super().__init__()
        self.words, self.embed = words, nn.Embedding(words, width)
        self.keys, self.cell = nn.Linear(width, width), nn.LSTMCell(2 * width, width)
        self.out, self.drop = nn.Linear(width, words), nn.Dropout(0.1)

    def forward(self, x):
        targets = (x[:, :, 0].abs() * 1000).astype("int64") % self.words
        word, state, loss = targets[:, 0], None, 0
        h = x.mean(1)
        for t in range(1, targets.shape[1]):
            weights = F.softmax(paddle.bmm(self.keys(x), h.unsqueeze(2)), 1)
            context = (weights * x).sum(1)
            h, state = self.cell(paddle.concat([self.drop(self.embed(word)), context], 1), state)
            word = targets[:, t]
            loss += F.cross_entropy(self.out(h), word)
        return (loss + h.mean()) / targets.shape[1]


class CRF(nn.Layer):
    def __init__(self, width, tags=12):
        super().__init__()
        self.emit, self.moves = nn.Linear(width, tags), self.create_parameter([tags, tags])

    def forward(self, x):
        scores, mask = self.emit(x).transpose([1, 0, 2]), (x[:, :, 0] > -1).t()
        alpha = scores[0]
        for t in range(1, len(scores)):
            new = paddle.logsumexp(alpha.unsqueeze(2) + self.moves + scores[t].unsqueeze(1), 1)
            alpha = paddle.where(mask[t].unsqueeze(1), new, alpha)
        return paddle.logsumexp(alpha, 1).mean()


class MidpointODE(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.f = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))

    def forward(self, x):
        dt, ys = 0.05, [x[:, 0] * 1]
        for i in range(x.shape[1] - 1):
            y, time = ys[-1], i * dt
            ys.append(y + dt * self.f(y + dt / 2 * self.f(y + time)))
        return F.mse_loss(paddle.stack(ys, 1), x)


class KalmanFilter(nn.Layer):
    def __init__(self, width, states=4):
        super().__init__()
        self.move, self.see = self.create_parameter([states] * 2), nn.Linear(width, states)

    def forward(self, x):
        seen, eye = self.see(x), paddle.eye(4)
        mean, cov = paddle.zeros([x.shape[0], 4]), eye * 1
        out = paddle.zeros_like(seen)
        for t, y in enumerate(seen.unbind(1)):
            mean, cov = mean @ self.move, self.move.t() @ cov @ self.move + 0.1 * eye
            gain = cov @ paddle.linalg.inv(cov + eye)
            mean, cov = mean + (y - mean) @ gain.t(), cov - gain @ cov
            out[:, t] = mean
        return (out - seen).square().mean()


MODELS = HandWrittenGRU, CellInRNN, AttentionDecoder, CRF, MidpointODE, KalmanFilter
