"""Operators in plain NumPy, to compare kernels with."""

import numpy as np


def rms_norm(x, gain, epsilon):
    return x / np.sqrt(np.mean(x.astype(float) ** 2, axis=-1, keepdims=True) + epsilon) * gain


def attention(q, k, v, size, visible, scale):
    """`visible` is a mask, [queries, keys]. Keys and values are rounded as the cache rounds them."""
    k, v = (x.astype(np.float16).astype(float).reshape(len(x), -1, size) for x in (k, v))
    scores = np.einsum("qhgd,khd->qhgk", q.reshape(len(q), k.shape[1], -1, size), k, optimize=True) * scale
    scores = np.where(visible[:, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("qhgk,khd->qhgd", weights / weights.sum(-1, keepdims=True), v, optimize=True).reshape(q.shape)
