"""Every layer, under the module path that torch gives it."""

from flowcompat.nn.modules.activation import *  # noqa: F403
from flowcompat.nn.modules.adaptive import *  # noqa: F403
from flowcompat.nn.modules.batchnorm import *  # noqa: F403
from flowcompat.nn.modules.channelshuffle import *  # noqa: F403
from flowcompat.nn.modules.container import *  # noqa: F403
from flowcompat.nn.modules.conv import *  # noqa: F403
from flowcompat.nn.modules.distance import *  # noqa: F403
from flowcompat.nn.modules.dropout import *  # noqa: F403
from flowcompat.nn.modules.flatten import *  # noqa: F403
from flowcompat.nn.modules.fold import *  # noqa: F403
from flowcompat.nn.modules.instancenorm import *  # noqa: F403
from flowcompat.nn.modules.linear import *  # noqa: F403
from flowcompat.nn.modules.loss import *  # noqa: F403
from flowcompat.nn.modules.module import Module as Module
from flowcompat.nn.modules.normalization import *  # noqa: F403
from flowcompat.nn.modules.padding import *  # noqa: F403
from flowcompat.nn.modules.pixelshuffle import *  # noqa: F403
from flowcompat.nn.modules.pooling import *  # noqa: F403
from flowcompat.nn.modules.rnn import *  # noqa: F403
from flowcompat.nn.modules.sparse import *  # noqa: F403
from flowcompat.nn.modules.transformer import *  # noqa: F403
from flowcompat.nn.modules.upsampling import *  # noqa: F403

__all__ = [name for name in dir() if name[0].isupper()]
