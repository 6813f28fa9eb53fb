"""What each Xid number asks for, after the "immediate action" of NVIDIA's Xid catalogue."""

OFF_THE_BUS = 79
RESTART_THE_VM = 151
NAMES_THE_REMEDY = 154

IGNORE = {37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
RESTART_THE_JOB = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
HARMLESS = IGNORE | RESTART_THE_JOB

NEEDS_RESET = {
    46: "the GPU stopped processing",
    62: "an internal micro-controller halted",
    64: "a memory row or page could not be remapped",
    95: "an uncontained ECC error",
    109: "a context switch timed out",
    110: "a security fault",
    119: "the GSP firmware timed out",
    120: "the GSP firmware failed",
    136: "link training failed",
    140: "an unrecovered ECC error",
    143: "the GPU failed to initialise",
    RESTART_THE_VM: "a key rotation failed",
    NAMES_THE_REMEDY: "the driver asks for recovery",
    155: "an NVLink went down",
    156: "a resource was retired",
    158: "a fatal timeout",
}
HARDWARE = {
    48: "a double-bit ECC error",
    54: "auxiliary power is not connected",
    74: "an NVLink error",
    **dict.fromkeys(range(144, 151), "a fatal NVLink error"),
}
