"""What a program says when its own CUDA packages do not fit the GPU, the driver or each other."""

from gpuvalidate.leads import commands
from gpuvalidate.leads.message import Message, Rank, cuda_error

MESSAGES = [
    Message(
        [
            "no kernel image is available",
            *cuda_error(209, "NoKernelImageForDevice", "NO_BINARY_FOR_GPU"),
            "is not compatible with the current PyTorch installation",
            "PyTorch no longer supports this GPU",
            "which is of compute capability (CC)",
            "does not include kernels for this GPU",
            "Minimum and Maximum cuda capability supported",
            "CUDA error: invalid device function",
            "CUBLAS_STATUS_ARCH_MISMATCH",
            "CUDNN_STATUS_ARCH_MISMATCH",
        ],
        "The program, or one of its extensions, holds no code for this GPU's architecture. Its build is at fault,"
        " not the node",
        ["app.no-kernel", "cuda.gpu-too-new", "cuda.gpu-too-old"],
        command=commands.APPLICATION,
    ),
    Message(
        [
            "Unsupported gpu architecture",
            "is not defined for option 'gpu-name'",
            "invalid value for --gpu-architecture",
        ],
        "The CUDA compiler that the program uses does not know this GPU's architecture",
        ["cuda.gpu-too-new", "cuda.gpu-too-old"],
        command=commands.CUDA_VERSION,
    ),
    Message(
        [
            "PTX was compiled with an unsupported toolchain",
            *cuda_error(222, "UnsupportedPtxVersion", "UNSUPPORTED_PTX_VERSION"),
        ],
        "CUDA error 222: the program's PTX comes from a newer CUDA than the driver can compile",
        ["app.ptx-too-new", "cuda.minor-version-compatibility", "cuda.driver-too-old"],
        command=commands.APPLICATION,
    ),
    Message(
        [
            "device kernel image is invalid",
            "a PTX JIT compilation failed",
            *cuda_error(218, "InvalidPtx", "INVALID_PTX"),
            "CUDA_ERROR_INVALID_IMAGE",
        ],
        "The driver cannot load the program's GPU code. Mostly that was built for a newer CUDA, or for another GPU",
        ["app.driver-too-old", "app.ptx-too-new", "app.no-kernel"],
        command=commands.APPLICATION,
    ),
    Message(
        [
            "Torch not compiled with CUDA enabled",
            "CUDA-enabled jaxlib is not installed",
            "compiled without GPU support",
            "Distributed package doesn't have NCCL built in",
        ],
        "The installed package is a build without CUDA. That says nothing of the node",
        ["app.cpu-only"],
        command=commands.APPLICATION,
    ),
    Message(
        [
            "libcudart.so",
            "libcublas",
            "libcublasLt",
            "libcusparseLt",
            "libcudnn",
            "libcusparse",
            "libcusolver",
            "libcufft",
            "libcurand",
            "libcupti",
            "libnvrtc",
            "libnvJitLink",
            "libnccl.so",
            "libtorch_cuda",
            "libc10_cuda",
        ],
        "A CUDA library that the program must bring itself is missing, or is of another version than the rest. The"
        " driver does not hold these. An undefined symbol mostly means that LD_LIBRARY_PATH brings in another copy",
        ["app.library-unloadable", "app.files-overwritten"],
        command=commands.APPLICATION,
        beside=r"cannot open shared|undefined symbol|not found|not defined in file|(could not|unable to|cannot) load",
    ),
    Message(
        [
            "Cannot dlopen some GPU libraries",
            "compiled with different CUDA versions",
            "mismatches the version that was used to compile",
            "cuDNN version incompatibility",
            "Loaded runtime CuDNN library",
            "Outdated cuDNN installation",
            "Outdated CUDA installation",
            "Unable to load cuSPARSE",
            "Unable to load cuDNN",
            *(f"The {name} library was not found" for name in ("cuSPARSE", "cuBLAS", "cuSOLVER", "cuFFT", "cuDNN")),
            "CUDNN_STATUS_SUBLIBRARY",
            "CUDA Setup failed despite",
        ],
        "The program's CUDA packages are incomplete, or are of versions that do not fit each other. LD_LIBRARY_PATH"
        " can bring in a second set",
        ["app.library-unloadable", "app.packages-disagree", "app.files-overwritten"],
        command=commands.APPLICATION,
    ),
    Message(
        [
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_NOT_INITIALIZED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "Could not create cudnn handle",
            "DNN library initialization failed",
            "Failed to get convolution algorithm",
            "Unable to find a valid cuDNN algorithm",
        ],
        "cuBLAS or cuDNN did not start. Mostly the GPU's memory is full; otherwise the library does not fit the driver",
        ["cuda.memory-held", "health.leaked-process", "cuda.driver-too-old"],
        command=commands.GPU_PROCESSES,
    ),
    Message(
        ["CUBLAS_STATUS_", "CUDNN_STATUS_", "CUSOLVER_STATUS_", "CUSPARSE_STATUS_", "cuFFT error"],
        "A CUDA library failed. Mostly the program gave it bad input or an earlier kernel had failed; an Xid at"
        " that time would point to the GPU",
        ["health.xid", "health.past-xid"],
        command=commands.RECENT_EVENTS,
        rank=Rank.GENERAL,
        unless=r"_STATUS_SUCCESS",
    ),
]
