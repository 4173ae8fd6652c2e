"""Each Ascend chip's memory and speed, as a table that needs no card."""

from dataclasses import dataclass

from ascend_recipes.base.console import UserError, some


@dataclass(frozen=True)
class Chip:
    """One model of Ascend chip, with its memory and peak speed."""

    name: str
    gib: float  # as sold
    tflops: int  # dense, in 16 bits: cube cores x clock x 2 x 16^3. Resellers quote higher figures
    is_a2_or_later: bool = True  # and so has bf16 and fused attention

    @property
    def total_memory(self) -> int:
        """The memory in bytes, as torch reports it. From A2 on, that excludes the driver's own share."""
        if not self.is_a2_or_later:
            gib = self.gib
        elif self.gib == 32:
            gib = 29.5
        else:
            gib = 61.27 if self.name.startswith("Ascend910_9") else 60.96
        return int(gib * 2**30)


ASCEND = {
    chip.name: chip
    for chip in (
        Chip("Ascend910B1", 64, 364),
        Chip("Ascend910B2", 64, 354),
        Chip("Ascend910B2C", 64, 354),
        Chip("Ascend910B3", 64, 295),
        Chip("Ascend910B4", 32, 246),
        Chip("Ascend910B4-1", 64, 246),
        # A3, or 910C. Each is one die, and a card has two.
        Chip("Ascend910_9391", 64, 364),
        Chip("Ascend910_9392", 64, 364),
        Chip("Ascend910_9381", 64, 354),
        Chip("Ascend910_9382", 64, 354),
        Chip("Ascend910_9372", 64, 295),
        Chip("Ascend910_9362", 64, 246),
        Chip("Ascend910_9363", 32, 246),
        Chip("Ascend910A", 32, 262, False),
        Chip("Ascend910ProA", 32, 288, False),
        Chip("Ascend910PremiumA", 32, 320, False),
        Chip("Ascend910B", 32, 221, False),
        Chip("Ascend910ProB", 32, 283, False),
        *(Chip(f"Ascend310P{number}", 21, 69, False) for number in (1, 2, 3, 4, 5, 7)),
        Chip("Ascend310P3-44GB", 42.6, 69, False),  # our name for the smaller chip of a 96 GB 300I Duo
    )
}
_NVIDIA_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989, "NVIDIA A100": 312}


def named(text: str) -> Chip:
    """Return the chip that a user's `--chip` names, in any case, with or without "Ascend"."""
    wanted = "".join(text.lower().split()).removeprefix("ascend")
    if wanted == "910b" and text != "Ascend910B":
        raise UserError(
            f"--chip {text} could be several chips. `npu-smi info` shows which: 910B1, 910B2, 910B3 and 910B4-1 have "
            "64 GiB, and 910B4 has 32. The first generation, with no digit, is --chip Ascend910B."
        )
    for chip in ASCEND.values():
        if chip.name.lower().removeprefix("ascend") == wanted:
            return chip
    raise UserError(f"--chip {text} is not known. Give one of {some(ASCEND, len(ASCEND))}, or run on that machine.")


def like(device_name: str, total_memory: int) -> Chip | None:
    """Return the known chip that has this name and about this much memory, or None.

    The memory need not match exactly, because cards of one kind differ a little, by driver and by die.
    """
    names = (device_name, f"{device_name}-44GB")
    close = (chip for chip in ASCEND.values() if abs(chip.total_memory / total_memory - 1) < 0.02)
    return next((chip for chip in close if chip.name in names), None)


def peak_tflops(device_name: str) -> int | None:
    """Return the dense 16-bit peak of an Ascend or NVIDIA device, or None if the device is not known."""
    if chip := ASCEND.get(device_name):
        return chip.tflops
    return _NVIDIA_TFLOPS.get(device_name.partition("-")[0].removesuffix(" 80GB PCIe"))
