"""The attention layers, and the other layers that saved models contain."""

from keras_fanl.layers.blend import Blend
from keras_fanl.layers.cbam import CBAM
from keras_fanl.layers.channel_scale import ChannelScale
from keras_fanl.layers.conv_block import ConvBlock
from keras_fanl.layers.coordinate_attention import CoordinateAttention
from keras_fanl.layers.eca import ECA
from keras_fanl.layers.fanl import FANL
from keras_fanl.layers.gaussian_verdict import (
    FindingVerdict,
    GaussianVerdict,
    Hesitation,
    ImageStatistics,
)
from keras_fanl.layers.patch_grid import GridToTokens, TokensToGrid
from keras_fanl.layers.plain_gates import PlainGates
from keras_fanl.layers.resample import Resample
from keras_fanl.layers.spread_pool import SpreadPool
from keras_fanl.layers.squeeze_excite import SqueezeExcite
from keras_fanl.layers.standardize import Standardize
from keras_fanl.layers.verdict import Verdict
from keras_fanl.layers.views import Pool, Views

__all__ = [
    "CBAM",
    "ECA",
    "FANL",
    "Blend",
    "ChannelScale",
    "ConvBlock",
    "CoordinateAttention",
    "FindingVerdict",
    "GaussianVerdict",
    "GridToTokens",
    "Hesitation",
    "ImageStatistics",
    "PlainGates",
    "Pool",
    "Resample",
    "SpreadPool",
    "SqueezeExcite",
    "Standardize",
    "TokensToGrid",
    "Verdict",
    "Views",
]
