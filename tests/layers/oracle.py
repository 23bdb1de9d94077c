"""Reference implementations of the layers in inference mode, in float64 NumPy and SciPy."""

import numpy as np
from scipy import ndimage
from scipy.special import expit, softmax


def get_value(variable):
    return np.asarray(variable.numpy(), float)


def get_spatial_axes(x):
    return tuple(range(1, x.ndim - 1))


def compute_descriptors(x):
    return x.mean(get_spatial_axes(x)), x.max(get_spatial_axes(x))


def apply_dense(layer, x):
    return x @ get_value(layer.kernel) + (get_value(layer.bias) if layer.use_bias else 0)


def apply_mlp(hidden_layer, output_layer, x):
    return apply_dense(output_layer, np.maximum(apply_dense(hidden_layer, x), 0))


def apply_batch_norm(layer, x):
    return (x - get_value(layer.moving_mean)) / np.sqrt(get_value(layer.moving_variance) + 1e-5)


def apply_channel_gate(x, gate):
    return x * np.expand_dims(gate, get_spatial_axes(x))


def compute_map_gate(layer, *maps):
    kernel = get_value(layer.kernel)[None, ..., 0]
    logits = sum(
        ndimage.correlate(values, kernel[..., index], mode="constant")
        for index, values in enumerate(maps)
    )
    return expit(logits + (0 if layer.bias is None else get_value(layer.bias)))[..., None]


def compute_triple(layer, z):
    sigma = 0.1 + 0.4 * expit(apply_mlp(layer.sigma_hidden, layer.sigma_output, z))[..., None]
    exponent = (z[..., None] - get_value(layer.centers)) ** 2 / (2 * sigma**2)
    gaussian = np.exp(-np.minimum(exponent, 10))
    mu = gaussian / (gaussian.sum(-1, keepdims=True) + 1e-8)
    nu = (1 - mu) ** 1.6
    pi = np.clip(1 - mu - nu, 0.01, 0.98)
    return np.stack([mu, nu, pi]) / (mu + nu + pi)


def compute_fusion_weights(layer, mean, maximum):
    if layer.membership_only or layer.fusion_weights:
        return np.tile(layer.fusion_weights or (1, 0, 0), (len(mean), 1))
    std = mean.std(1, ddof=1) if mean.shape[1] > 1 else np.zeros(len(mean))
    skewness = ((mean.T - mean.mean(1)) ** 3).mean(0) / (std**3 + 1e-8)
    statistics = np.stack([mean.mean(1), std, mean.max(1), mean.min(1), skewness], axis=1)
    encodings = [
        apply_dense(layer.feature_encoder, (mean + maximum) / 2),
        apply_dense(layer.stats_encoder, statistics),
    ]
    logits = apply_mlp(layer.fusion_hidden, layer.fusion_output, np.hstack(encodings))
    return softmax(logits / np.clip(get_value(layer.temperature), 0.1, 5), axis=1)


def apply_fanl(layer, x, guide=None):
    """Return the output and the details of a `FANL` layer."""
    descriptors = compute_descriptors(x)
    cluster_weights = np.full(layer.num_clusters, 1 / layer.num_clusters)
    if layer.normalize:
        standardized = apply_batch_norm(layer.descriptor_norm, np.hstack(descriptors))
        descriptors = np.hsplit(0.5 + 0.25 * standardized, 2)
        cluster_weights = softmax(get_value(layer.cluster_logits))
    mu, nu, pi = np.mean([compute_triple(layer, z) for z in descriptors], axis=0)
    weights = compute_fusion_weights(layer, *descriptors)
    alpha, beta, gamma = weights.T[..., None, None]
    scores = (alpha * mu + beta * (1 - nu) + gamma * pi) @ cluster_weights
    if layer.normalize:
        scores = apply_batch_norm(layer.score_norm, scores)
    y, details = apply_gates(layer, scores, x, guide)
    triple = {"membership": mu, "non_membership": nu, "hesitation": pi}
    return y, {**triple, "fusion_weights": weights, **details}


def apply_gates(layer, scores, x, guide=None):
    channel_gate = expit(apply_mlp(layer.channel_hidden, layer.channel_output, scores))
    y, details = apply_channel_gate(x, channel_gate), {"channel_attention": channel_gate}
    if layer.spatial_gate:
        details["spatial_attention"] = compute_map_gate(layer.spatial_conv, y.mean(-1), y.max(-1))
        y = y * details["spatial_attention"]
    if guide is not None and layer.guidance:
        zoom = np.divide(x.shape[:-1], guide.shape[:-1])
        guide_map = ndimage.zoom(guide.mean(-1), zoom, order=1, mode="nearest", grid_mode=True)
        details["guide_attention"] = compute_map_gate(layer.guide_conv, guide_map)
        y = y * details["guide_attention"]
    return y + x * layer.residual, details


def apply_plain_gates(layer, x):
    return apply_gates(layer, sum(compute_descriptors(x)) / 2, x)[0]


def apply_squeeze_excite(layer, x):
    logits = apply_mlp(layer.squeeze, layer.excite, x.mean(get_spatial_axes(x)))
    return apply_channel_gate(x, expit(logits))


def apply_cbam(layer, x):
    logits = sum(apply_mlp(layer.squeeze, layer.excite, z) for z in compute_descriptors(x))
    y = apply_channel_gate(x, expit(logits))
    return y * compute_map_gate(layer.spatial_conv, y.mean(-1), y.max(-1)) + x * layer.residual


def apply_eca(layer, x):
    return apply_channel_gate(x, compute_map_gate(layer.conv, x.mean(get_spatial_axes(x)))[..., 0])


def apply_coordinate_attention(layer, x):
    y, axes = x, get_spatial_axes(x)
    for axis, gate in zip(axes, layer.gates, strict=True):
        profile = x.mean(tuple(set(axes) - {axis}), keepdims=True)
        hidden = apply_batch_norm(layer.norm, apply_dense(layer.squeeze, profile))
        hidden = hidden * get_value(layer.norm.gamma) + get_value(layer.norm.beta)
        y = y * expit(apply_dense(gate, hidden * np.clip(hidden + 3, 0, 6) / 6))
    return y


def apply_layer(layer, x):
    """Return the output of any attention layer, without a guide."""
    functions = {
        "FANL": lambda layer, x: apply_fanl(layer, x)[0],
        "PlainGates": apply_plain_gates,
        "SqueezeExcite": apply_squeeze_excite,
        "CBAM": apply_cbam,
        "ECA": apply_eca,
        "CoordinateAttention": apply_coordinate_attention,
    }
    return functions[type(layer).__name__](layer, np.asarray(x, float))
