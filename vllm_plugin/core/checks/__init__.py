"""Host checks of shapes, dtypes, devices, strides and limits. None reads a tensor's values.

They run in every call, so a message is only built once a check has failed.
"""

from .batch import check_batch as check_batch
from .batch import check_workspace as check_workspace
from .cache import spec_of as spec_of
from .call import OutputGuard as OutputGuard
from .call import check_call as check_call
from .call import check_call_alignment as check_call_alignment
from .call import check_tokens as check_tokens
from .tensors import check_factor as check_factor
from .tensors import check_rank as check_rank
from .tensors import check_shape as check_shape
from .tensors import check_tensor as check_tensor
from .write import check_write as check_write
from .write import check_write_alignment as check_write_alignment
