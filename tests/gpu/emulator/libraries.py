"""cuDNN and cuBLASLt as their C functions, written in NumPy from NVIDIA's descriptions of them.

They are called through ctypes, and know only what descriptors and addresses tell them. Each is
awkward where the real one may be: it truncates to TF32 unless told not to, ranks unwanted
algorithms first, adds atomically in the result's own type, spoils its workspace, and cannot be
captured the first time that it meets a problem.
"""

import ctypes
import itertools
import math
from types import SimpleNamespace

import numpy as np

from neonish.backends.gpu.cublaslt import CublasLt, Heuristic
from neonish.backends.gpu.cudnn import Cudnn, Performance
from neonish.backends.reference.kernels import conv, linalg
from neonish.ops.conv import convolved_sizes

WORKSPACE_BYTES = 1000


class NotSupported(Exception):
    pass


def put(address, c_type, value):
    c_type.from_address(address).value = value


def int_array(address, count):
    return tuple((ctypes.c_int * count).from_address(address))


def float_at(address):
    return ctypes.c_float.from_address(address).value


def strided_view(address, dtype, shape, strides):
    """Memory as an array. The strides count elements."""
    if dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    size = np.dtype(dtype).itemsize
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[stride * size for stride in strides])


def operand(view, tf32):
    """A float32 copy, truncated to TF32's 10 bits after the point if that is allowed."""
    x = view.astype(np.float32, order="C")
    if tf32:
        x = np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))
    return x


class HostLibrary:
    """Offers its methods as C functions with the signatures that the backend declares."""

    def __init__(self, device):
        self.device = device
        self.objects = {}
        self.calls = []  # the name and the settings of each problem that was run
        self.refuses = False  # to have an algorithm for anything
        self.last_error = b""
        self._handles = itertools.count(0x1000, 16)
        self._met = set()
        self._texts = []
        for name, (result, *parameters) in self.signatures.items():
            result = ctypes.c_void_p if result is ctypes.c_char_p else result
            prototype = ctypes.CFUNCTYPE(result, *parameters)
            setattr(self, name, prototype(self._reporting(self.implementation(name))))

    def implementation(self, name):
        return getattr(self, name)

    def _reporting(self, function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except NotSupported:
                return self.NOT_SUPPORTED
            except Exception as error:
                self.last_error = repr(error).encode()
                return self.BAD_PARAMETER

        return call

    def text(self, message):
        self._texts.append(ctypes.create_string_buffer(message))
        return ctypes.addressof(self._texts[-1])

    def create(self, result, **fields):
        handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(**fields)
        put(result, ctypes.c_void_p, handle)

    def destroy(self, handle):
        del self.objects[handle]

    def run(self, problem, stream, workspace, workspace_bytes, compute):
        assert self.device.depth, "the context is not current"
        assert stream == self.device.stream.handle, "not on the backend's stream"
        assert workspace_bytes >= WORKSPACE_BYTES and workspace % 256 == 0, "a bad workspace"
        assert self.device.capturing is None or problem in self._met, "captured on first use"
        self._met.add(problem)

        def work():
            ctypes.memset(workspace, 0xFF, WORKSPACE_BYTES)
            with np.errstate(all="ignore"):
                compute()

        self.device.enqueue(work)


def blend(result, alpha, computed, beta):
    result[...] = alpha * computed + beta * result.astype(np.float32) if beta else alpha * computed


class HostCudnn(HostLibrary):
    signatures = Cudnn.signatures
    BAD_PARAMETER, NOT_SUPPORTED = 2000, 3000
    DTYPES = {0: "float32", 2: "float16", 9: "bfloat16"}  # noqa: RUF012
    FMA_MATH = 3
    #: (algorithm, status, is deterministic), best first: a transform, one that fails, and the rest
    RANKINGS = {  # noqa: RUF012
        "Forward": [(6, 0, 1), (2, 3000, 1), (1, 0, 1), (0, 0, 1)],
        "BackwardData": [(4, 0, 1), (2, 3000, 1), (0, 0, 0), (1, 0, 1)],
        "BackwardFilter": [(5, 0, 1), (3, 3000, 0), (0, 0, 0), (1, 0, 1)],
    }

    def __init__(self, device):
        super().__init__(device)
        self.refused_at_launch = set()  # (direction, algorithm)

    def implementation(self, name):
        if name.startswith("cudnnCreate"):
            return lambda result: self.create(result, stream=0, math=0, groups=1)
        if name.startswith("cudnnDestroy"):
            return self.destroy
        for direction in self.RANKINGS:
            if direction in name:
                method = self.rank if "Algorithm" in name else self.convolve
                method = self.workspace_size if "Workspace" in name else method
                return lambda *arguments: method(direction, *arguments)
        return super().implementation(name)

    def cudnnGetVersion(self):
        return 90000

    def cudnnGetErrorString(self, status):
        return self.text(b"CUDNN_STATUS_%d" % status)

    def cudnnGetLastErrorString(self, message, size):
        text = self.last_error[: size - 1] + b"\0"
        ctypes.memmove(message, text, len(text))

    def cudnnSetStream(self, handle, stream):
        self.objects[handle].stream = stream

    def cudnnSetTensorNdDescriptor(self, handle, data_type, ndim, shape, strides):
        assert ndim >= 4 and min(int_array(shape, ndim) + int_array(strides, ndim)) > 0
        self.objects[handle].view = (
            self.DTYPES[data_type],
            int_array(shape, ndim),
            int_array(strides, ndim),
        )

    def cudnnSetFilterNdDescriptor(self, handle, data_type, order, ndim, shape):
        filters, channels, *taps = shape = int_array(shape, ndim)
        stored = (filters, *taps, channels) if order == 1 else shape  # 1: KRSC, 0: KCRS
        strides = [math.prod(stored[axis + 1 :]) for axis in range(ndim)]
        if order == 1:
            strides.insert(1, strides.pop())
        self.objects[handle].view = self.DTYPES[data_type], shape, tuple(strides)

    def cudnnSetConvolutionNdDescriptor(self, handle, ndim, padding, stride, dilation, mode, sums):
        assert (mode, sums) == (1, 0), "not a cross-correlation in float32"
        self.objects[handle].window = {
            "padding": int_array(padding, ndim),
            "stride": int_array(stride, ndim),
            "dilation": int_array(dilation, ndim),
        }

    def cudnnSetConvolutionGroupCount(self, handle, groups):
        self.objects[handle].groups = groups

    def cudnnSetConvolutionMathType(self, handle, math_type):
        self.objects[handle].math = math_type

    def check(self, direction, first, second, convolution, output):
        given = [self.objects[handle].view for handle in (first, second, output)]
        order = {"Forward": (0, 1, 2), "BackwardData": (2, 0, 1), "BackwardFilter": (0, 2, 1)}
        dtypes, (x, w, y), _ = zip(*(given[i] for i in order[direction]), strict=True)
        settings = self.objects[convolution]
        assert len(set(dtypes)) == 1 and x[1] == w[1] * settings.groups
        assert y == (x[0], w[0], *convolved_sizes(x[2:], w[2:], **settings.window))
        return given, settings

    def rank(self, direction, handle, first, second, convolution, output, room, count, results):
        self.check(direction, first, second, convolution, output)
        ranking = [] if self.refuses else self.RANKINGS[direction][:room]
        entries = (Performance * room).from_address(results)
        for entry, (algorithm, status, deterministic) in zip(entries, ranking, strict=False):
            entry.algo, entry.status, entry.determinism = algorithm, status, deterministic
        put(count, ctypes.c_int, len(ranking))

    def workspace_size(self, direction, handle, first, second, convolution, output, algo, result):
        self.check(direction, first, second, convolution, output)
        put(result, ctypes.c_size_t, self.needs(algo))

    def needs(self, algorithm):
        return WORKSPACE_BYTES * (2 - algorithm % 2)

    def convolve(self, direction, handle, alpha, of_a, a, of_b, b, convolution, algorithm, *rest):
        workspace, workspace_bytes, beta, of_c, c = rest
        views, settings = self.check(direction, of_a, of_b, convolution, of_c)
        if (direction, algorithm) in self.refused_at_launch:
            raise NotSupported
        assert a % 16 == b % 16 == c % 16 == 0 and workspace_bytes >= self.needs(algorithm)
        is_atomic = (algorithm, 0, 0) in self.RANKINGS[direction]
        a, b, c = (strided_view(at, *view) for at, view in zip((a, b, c), views, strict=True))
        tf32 = a.dtype == np.float32 and settings.math != self.FMA_MATH
        alpha, beta = float_at(alpha), float_at(beta)
        attrs = {"groups": settings.groups, **settings.window}
        self.calls.append(SimpleNamespace(direction=direction, algorithm=algorithm, views=views))

        def compute():
            first, second = operand(a, tf32), operand(b, tf32)
            if direction == "Forward":
                computed = conv.conv(first, second, **attrs)
            elif direction == "BackwardData":
                computed = conv.conv_input_grad(second, first, c.shape, **attrs)
            elif is_atomic and c.dtype != np.float32:
                computed = np.zeros(c.shape, c.dtype)
                for x, dy in zip(first[:, None], second[:, None], strict=True):
                    computed += conv.conv_weight_grad(x, dy, c.shape, **attrs).astype(c.dtype)
            else:
                computed = conv.conv_weight_grad(first, second, c.shape, **attrs)
            blend(c, alpha, computed.astype(np.float32), beta)

        stream = self.objects[handle].stream
        self.run((direction, *views), stream, workspace, workspace_bytes, compute)


class HostCublasLt(HostLibrary):
    signatures = CublasLt.signatures
    BAD_PARAMETER, NOT_SUPPORTED = 7, 15
    DTYPES = {0: "float32", 2: "float16", 14: "bfloat16"}  # noqa: RUF012
    COMPUTE_32F, COMPUTE_TF32 = 68, 77
    ALGORITHM = 0xA160

    def implementation(self, name):
        if name.endswith("Destroy"):
            return self.destroy
        if name.endswith("SetAttribute"):
            return self.set_attribute
        return super().implementation(name)

    def cublasLtGetVersion(self):
        return 130000

    def cublasLtGetStatusName(self, status):
        return self.text(b"CUBLAS_STATUS_%d %s" % (status, self.last_error))

    def cublasLtCreate(self, result):
        self.create(result)

    def cublasLtMatmulDescCreate(self, result, compute, scale_type):
        assert compute in (self.COMPUTE_32F, self.COMPUTE_TF32) and scale_type == 0
        self.create(result, compute=compute, attributes={3: 0, 4: 0})  # TRANSA, TRANSB

    def cublasLtMatrixLayoutCreate(self, result, data_type, rows, columns, leading):
        assert leading >= rows > 0 and columns > 0
        matrix = self.DTYPES[data_type], rows, columns, leading
        self.create(result, matrix=matrix, attributes={5: 1, 6: 0})  # the batch's count and stride

    def cublasLtMatmulPreferenceCreate(self, result):
        # The workspace, the reduction schemes, and the alignments of A, B, C and D
        self.create(result, attributes={1: 0, 3: 7, 5: 256, 6: 256, 7: 256, 8: 256})

    def set_attribute(self, handle, attribute, value, size):
        attributes = self.objects[handle].attributes
        assert attribute in attributes
        attributes[attribute] = int.from_bytes(ctypes.string_at(value, size), "little")

    def view(self, handle):
        """The type, shape and strides of a stack of matrices, which are stored by columns."""
        dtype, rows, columns, leading = self.objects[handle].matrix
        batch = self.objects[handle].attributes
        return dtype, (batch[5], rows, columns), (batch[6], 1, leading)

    def cublasLtMatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, *rest):
        _, results, count = rest
        dtypes = [self.view(layout)[0] for layout in (a, b, c, d)]
        if self.refuses or dtypes[0] != dtypes[1] or dtypes[2] not in (dtypes[0], "float32"):
            raise NotSupported
        wishes = self.objects[preference].attributes
        assert wishes[1] >= WORKSPACE_BYTES
        found = Heuristic.from_address(results)
        found.algo[:5] = self.ALGORITHM, wishes[5], wishes[6], wishes[7], wishes[8]
        found.workspaceSize, found.state = WORKSPACE_BYTES, 0
        put(count, ctypes.c_int, 1)

    def cublasLtMatmul(self, handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, *rest):
        of_d, algorithm, workspace, workspace_bytes, stream = rest
        tag, *alignments = (ctypes.c_uint64 * 5).from_address(algorithm)
        assert tag == self.ALGORITHM and (c, of_c) == (d, of_d)
        assert not any(at % n for at, n in zip((a, b, c, d), alignments, strict=True)), "misaligned"
        views = [self.view(layout) for layout in (of_a, of_b, of_d)]
        a, b, d = (strided_view(at, *view) for at, view in zip((a, b, d), views, strict=True))
        settings = self.objects[operation]
        a = a.swapaxes(1, 2) if settings.attributes[3] else a
        b = b.swapaxes(1, 2) if settings.attributes[4] else b
        assert a.shape[2] == b.shape[1] and d.shape == (len(a), a.shape[1], b.shape[2])
        tf32, alpha, beta = settings.compute == self.COMPUTE_TF32, float_at(alpha), float_at(beta)
        self.calls.append(SimpleNamespace(views=views))

        def compute():
            blend(d, alpha, linalg.blocked_matmul(operand(a, tf32), operand(b, tf32)), beta)

        self.run(tuple(views), stream, workspace, workspace_bytes, compute)
