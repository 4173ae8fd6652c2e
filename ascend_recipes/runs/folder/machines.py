"""A run on machines that each have an output folder of their own.

The first machine holds each checkpoint and its marker. Under ZeRO, the others keep their ranks' shards, which the
marker lists. So a checkpoint counts only once it is whole everywhere, and any machine but the first can be replaced,
as long as it has no shards.
"""

import contextlib
import secrets
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ascend_recipes.base.console import UserError, some
from ascend_recipes.base.ranks import this_machine
from ascend_recipes.runs.folder import checkpoint
from ascend_recipes.runs.folder.checkpoint import Listing
from ascend_recipes.runs.folder.peers import Peers


@dataclass(frozen=True)
class Machines:
    """The output folders of a run. All ranks must call each method.

    One rank, its keeper, looks after each folder. Where the machines share one, the first rank is the only keeper.
    """

    folder: Path
    peers: Peers = field(default_factory=Peers)
    keeper_of_rank: tuple[int, ...] = (0,)

    @classmethod
    def find(cls, folder: Path, peers: Peers, local_rank: int) -> "Machines":
        """Find out which ranks see the first one's folder, which must exist."""
        if peers.world_size == 1:
            return cls(folder, peers)

        def leave_a_probe() -> str:
            name = f".probe-{secrets.token_hex(8)}"
            (folder / name).touch()
            return name

        probe = folder / peers.from_the_first(leave_a_probe)
        own = 0 if probe.exists() else peers.rank - local_rank
        keepers = tuple(peers.total(own if rank == peers.rank else 0) for rank in range(peers.world_size))
        if peers.rank == 0:
            probe.unlink()
        return cls(folder, peers, keepers)

    @property
    def keepers(self) -> list[int]:
        return sorted(set(self.keeper_of_rank))

    @property
    def is_keeper(self) -> bool:
        return self.peers.rank in self.keeper_of_rank

    @property
    def is_another_keeper(self) -> bool:
        """Whether this rank looks after a folder that is not the first machine's."""
        return self.is_keeper and self.peers.rank > 0

    @property
    def own_ranks(self) -> list[int]:
        """The ranks that write to the same folder as this one."""
        own = self.keeper_of_rank[self.peers.rank]
        return [rank for rank, keeper in enumerate(self.keeper_of_rank) if keeper == own]

    def require_the_same_first(self) -> None:
        """Refuse if another machine has checkpoints that the first lacks. The run would start anew over them."""
        if len(self.keepers) == 1:
            return
        of_the_first = self.peers.from_the_first(self._checksums_by_checkpoint)
        first_has_any = self.peers.from_the_first(lambda: any(self.folder.glob("checkpoint-*")))

        def check() -> None:
            own = self._checksums_by_checkpoint()
            unknown = [name for name in own if own[name] != of_the_first.get(name)]
            if not first_has_any:  # then shards count too
                unknown = [path.name for path in self._on_another_machine()]
            if unknown:
                raise UserError(
                    f"On {this_machine()}, {self.folder} holds {some(unknown)}, which machine 0 lacks. If that machine "
                    "was the first one before, give it NODE_RANK=0 again, and its address as MASTER_ADDR. Otherwise "
                    "check machine 0's --output_dir or, to start anew, give both another."
                )

        for keeper in self.keepers[1:]:
            self.peers.from_rank(keeper, check)

    def _checksums_by_checkpoint(self) -> dict[str, dict[str, int]]:
        return {path.name: checkpoint.read_marker(path).get("crc32", {}) for path in checkpoint.whole_in(self.folder)}

    def collect(self, saved: Path) -> Listing:
        """After a save, move the other machines' small files to the first, and return the shards that stay there."""
        small, shards = self._read_back(saved) if self.is_another_keeper else ({}, {})
        elsewhere: Listing = {}
        for keeper in self.keepers[1:]:
            its_small, its_shards = self.peers.from_rank(keeper, lambda: [small, shards])
            elsewhere |= its_shards
            if self.peers.rank == 0:
                for name, content in its_small.items():
                    (saved / Path(name).name).write_bytes(bytes.fromhex(content))
        return elsewhere

    def _read_back(self, saved: Path) -> tuple[dict[str, str], Listing]:
        """Take this machine's random states out of a new checkpoint, and return them with a list of its shards."""
        small = {}
        for path in filter(Path.exists, [saved / f"rng_state_{rank}.pth" for rank in self.own_ranks]):
            small[path.name] = path.read_bytes().hex()
            path.unlink()
        shards = checkpoint.read_back_shards(saved, self.own_ranks)
        with contextlib.suppress(OSError):  # it is empty, unless there are shards
            saved.rmdir()
        return small, shards

    def set_aside_all_but(self, last_step: int) -> None:
        """On every machine, rename the checkpoints that don't lead up to this step."""

        def on_the_first() -> list[str]:
            checkpoint.set_aside_all_but(self.folder, last_step)
            return [path.name for path in checkpoint.whole_in(self.folder)]

        kept = self.peers.from_the_first(on_the_first)
        for path in self._on_another_machine():
            if path.name not in kept:
                checkpoint.set_aside(path, "is no part of a whole checkpoint on machine 0")
        self.peers.wait_for_everyone()

    def follow_the_first(self) -> None:
        """On the other machines, remove the shards that the first one no longer lists."""
        if len(self.keepers) == 1:
            return
        has_state = self.peers.from_the_first(
            lambda: {path.name: checkpoint.can_be_resumed(path) for path in checkpoint.whole_in(self.folder)}
        )
        for path in self._on_another_machine():
            if path.name not in has_state:
                shutil.rmtree(path)
            elif not has_state[path.name]:
                checkpoint.remove_training_state(path)
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _on_another_machine(self) -> Iterator[Path]:
        found = list(self.folder.glob("checkpoint-*")) if self.is_another_keeper else []
        return (path for path in found if path.is_dir() and checkpoint.step_of(path) > 0)

    def holders_of(self, source: Path, files: Listing) -> dict[str, list[int]]:
        """Return, for each of these files, the keepers that have it unchanged in their folder `source`."""
        if not files:
            return {}
        own = checkpoint.intact_among(source, files) if self.is_keeper else []
        held = {keeper: self.peers.from_rank(keeper, lambda: own) for keeper in self.keepers}
        return {name: [keeper for keeper in self.keepers if name in held[keeper]] for name in files}

    def bring(self, source: Path, holders: dict[str, list[int]], wanted: Collection[str], target: Path) -> None:
        """Put the files that this keeper wants into `target`: as links if it holds them, and else as copies."""
        own = list(wanted) if self.is_keeper else []
        wanted_by = {keeper: set(self.peers.from_rank(keeper, lambda: own)) for keeper in self.keepers}
        for name, has_it in holders.items():
            receivers = [keeper for keeper in self.keepers if name in wanted_by[keeper] and keeper not in has_it]
            if name in own:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                if self.peers.rank in has_it:
                    _link(source / name, target / name)
            if receivers:
                self.peers.copy_file(has_it[0], source / name, target / name if self.peers.rank in receivers else None)
        self.peers.wait_for_everyone()


def _link(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source.resolve())
    except OSError:  # such as a bucket that is mounted as a folder
        shutil.copyfile(source, target)
