"""Errors that people meet on Ascend machines, and what to do about each. It imports nothing that can be broken."""

from __future__ import annotations

import re
import resource

from ascend_recipes.base.commands import SET_UP, tool

SOURCE_CANN = (
    "CANN is not installed, or its set_env.sh was not sourced. Start through run.sh, which looks for it, or run "
    "`source /usr/local/Ascend/cann/set_env.sh` (before CANN 8.5: ascend-toolkit/set_env.sh)."
)
TOO_HIGH_A_RATE = "The learning rate is probably too high"  # by which a sweep knows a run that has diverged
CAUSES_OF_A_STALL = "The network between the machines may be down, or a card, a disk or code of your own may hang."
GOING_ON = "The same command continues from the last checkpoint, if there is one."
_NOT_LOADED = "Failed to load the backend extension: torch_npu"  # what torch says of any failure to import it
_OUT_OF_MEMORY = r"(NPU|CUDA) out of memory|\bEL0004\b|\b207001\b"
_AVOID_SDPA = (
    'Our recipes and tools avoid that. In a program of your own, load the model with attn_implementation="eager". Or '
    f"upgrade CANN, then {SET_UP}."
)
_KNOWN = {
    r"lib(hccl|ascendcl)\.so: cannot open shared object file": SOURCE_CANN,
    r"libascend_hal\.so: cannot open shared object file": (
        "The driver's libraries are missing. Install the driver or, in a container, mount "
        "/usr/local/Ascend/driver/lib64, and source set_env.sh."
    ),
    "Two accelerators cannot be used at the same time": (
        f"torch was built for CUDA, and torch-npu needs its CPU build. Uninstall torch, then {SET_UP}."
    ),
    "undefined symbol": (
        "A compiled library was built for another torch. If it is torch-npu, the two are not a pair. To get the pair "
        f"for your CANN, {SET_UP}."
    ),
    "AclSetCompileopt.*error code is 500001": (
        "CANN's compiler did not start. It needs attrs, decorator, scipy, psutil and pyyaml in this Python, and below "
        f"CANN 9.0 it may need numpy 1.26 in place of 2. To get those, {SET_UP}."
    ),
    "not implemented for DT_BFLOAT16": "This chip has no bf16. Use --dtype fp16.",
    _OUT_OF_MEMORY: (
        "The card's memory ran out. Try --recompute all, a lower --micro_batch_tokens, a lower --max_length, and then "
        f"--quantize nf4 or --deepspeed zero3. {tool('monitor')} shows whether another job holds memory."
    ),
    "is not currently supported on the NPU backend and will fall back": (
        "An operator ran on the host's CPU, which is correct but slow. If that happens in every step, report it."
    ),
    r"\bEI0002\b|Notify register times out|\b50704[68]\b": (
        "A card waited too long for another, whose process died or lagged, or whose network is down. Read the first "
        "error of all processes. If it was only slow, raise --ddp_timeout, or HCCL_EXEC_TIMEOUT if you have set that."
    ),
    r"\bEI0006\b|Getting socket times out": (
        "The processes reached HCCL's set-up too far apart, or the cards' network is down. Raise "
        "HCCL_CONNECT_TIMEOUT, and check each card with `hccn_tool -i 0 -net_health -g`. If RANK_TABLE_FILE is set, "
        "it must list just the cards of this run."
    ),
    r"\bEJ0001\b|Failed to initialize the HCCP process": (
        "An earlier job still holds the card. End it (`npu-smi info` lists the processes), and start again."
    ),
    r"\bEJ0003\b|Failed to bind the IP port": (
        "HCCL's port is taken. Set HCCL_IF_BASE_PORT to another, or HCCL_HOST_SOCKET_PORT_RANGE=auto."
    ),
    "[Aa]ddress already in use": "Another job uses the port on which the processes meet. Set MASTER_PORT=29501.",
    r"Tensors must be contiguous|\bERR02002\b": "HCCL was given a strided tensor. Call .contiguous() on it first.",
    "get unsupported atten_mask shape": (
        "Before CANN 9.1, the card's attention can't broadcast a mask, as generating a padded batch needs. "
        f"{_AVOID_SDPA}"
    ),
    # Any two tensors may differ so, but in attention it is the heads, which are on the second axis.
    r"The size of tensor a \(\d+\) must match the size of tensor b \(\d+\) at non-singleton dimension 1\b": (
        "If the two sizes are the model's numbers of query and key heads: with CANN 8.3, attention on a 310P or a "
        f"first-generation 910 takes no grouped heads. {_AVOID_SDPA}"
    ),
    "Expected NPU tensor": "An operator was given a tensor that is still on the host. Move it with .to(device).",
    r"ret is -80(20|05)\b": "Another container probably holds this NPU. Free it there, or choose another card.",
    r"error code is (207004|107001)\b|Set visible device failed": (
        "ASCEND_RT_VISIBLE_DEVICES names a card that is not here. In a container, count the mounted cards from 0."
    ),
    "Cannot re-initialize NPU in forked subprocess": (
        "A forked process used the NPU. Use --dataloader_num_workers 0, or start the process with spawn."
    ),
    "Unsupported soc version": f"torch-npu is older than this chip. Upgrade CANN, then {SET_UP}.",
    r"\bE1600[25]\b|No ONNX parser is registered for optype": (
        "ATC can't read this ONNX model. Export it again with one opset domain, at version 18 or lower."
    ),
    "Attempting to unscale FP16 gradients": "Under fp16, the trained weights must be fp32. Don't cast them to fp16.",
    r"ACL_ERROR_RT_FEATURE_NOT_SUPPORT|\b207000\b": (
        "The chip or its software lacks a feature. Try --plain, which switches the fused operators off."
    ),
}
# torch and numpy say only that a write fell short, and not why.
_SHORT_WRITE = (
    r"PytorchStreamWriter failed writing|unexpected pos \d+ vs|basic_ios::clear: iostream error"
    r"|\d+ requested and \d+ written"
)
# These errors are no fault of any code, so they need no traceback.
_FILE_TOO_LARGE = (
    "A file grew beyond the size that is allowed. Raise the limit that `ulimit -f` shows or, if that is unlimited, "
    "write to a disk that takes larger files."
)
_NO_ROOM = {
    "File too large": _FILE_TOO_LARGE,
    "Disk quota exceeded": "Your quota on the disk is used up. Delete some of your files, or write to another disk.",
    f"No space left on device|{_SHORT_WRITE}": "The disk is full. Free some space, or write to another disk.",
}
_IS_INTACT = "What was saved before is intact, and the same command continues from there."
_OUTSIDE = {
    **{pattern: f"{advice} {_IS_INTACT}" for pattern, advice in _NO_ROOM.items()},
    r"gloo/transport.*(Timed out waiting|Connection timed out|No route to host|Network is unreachable)": (
        f"A rank waited too long for another. {CAUSES_OF_A_STALL} If it was only slow, raise --ddp_timeout. {GOING_ON}"
    ),
    "Gloo connectFullMesh failed": (
        "The machines met, but can't reach each other's ranks. Give machine 0's IP address as MASTER_ADDR, or name the "
        "interface between the machines in GLOO_SOCKET_IFNAME. No firewall may stand between them."
    ),
    r"gloo/transport.*(Connection (closed|reset) by peer|Read error|Broken pipe)": (
        f"Another process of this run has ended, on this machine or another; its own output says why. {GOING_ON}"
    ),
}


def out_of_room(error: BaseException) -> str:
    """Return the cause and remedy if a full disk, a quota or a limit on file size is behind an error, or else ""."""
    return _out_of_room(chain(error))


def _out_of_room(story: str) -> str:
    has_a_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
    if has_a_limit and re.search(_SHORT_WRITE, story) and "No space left" not in story:
        return _FILE_TOO_LARGE
    return next((advice for pattern, advice in _NO_ROOM.items() if re.search(pattern, story)), "")


def is_out_of_memory(story: str) -> bool:
    return bool(re.search(f"{_OUT_OF_MEMORY}|DefaultCPUAllocator: (can't|not enough)", story))


def out_of_memory_advice(next_flags: str) -> str:
    """Return the message for a run whose memory ran out, which ends with the flags to try next."""
    return (
        f"The memory ran out. Another job may hold some of it, which {tool('monitor')} would show. If not, try next: "
        f"{next_flags}"
    )


def outside_cause(story: str) -> str:
    """Return the cause and remedy of an error that is no fault of any code, and so needs no traceback, or else ""."""
    if re.search(_OUT_OF_MEMORY, story):
        return _KNOWN[_OUT_OF_MEMORY]
    if advice := _out_of_room(story):
        return f"{advice} {_IS_INTACT}"
    return next((advice for pattern, advice in _OUTSIDE.items() if re.search(pattern, story)), "")


def explain(log: str) -> dict[str, str]:
    """Find the known errors in a log, and map the cause and remedy of each to the first line that shows it.

    The errors are in the log's order.
    """
    found = []
    for pattern, advice in {**_KNOWN, **_OUTSIDE}.items():  # Python 3.8 has no | for these
        # A bare code counts only on a line about an error: it could be a step or a count of tokens.
        for match in re.finditer(pattern, log):
            line = log[log.rfind("\n", 0, match.start()) + 1 : match.end() + 300].partition("\n")[0]
            if not match[0].isdecimal() or re.search("(?i)err|fail|code", line):
                found.append((match.start(), advice, line.strip()[-400:]))
                break
    if not found and _NOT_LOADED in log:
        return {SOURCE_CANN: _NOT_LOADED}
    return {advice: line for _, advice, line in sorted(found)}


def chain(error: BaseException | None) -> str:
    """Return the text of an error and of its causes, with the root cause last."""
    return f"{error}\n{chain(error.__cause__ or error.__context__)}".strip() if error else ""
