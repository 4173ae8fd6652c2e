"""The bytes of live tensors. A real allocator also rounds, caches and fragments."""

import weakref


class Allocated:
    sizes, now, peak = {}, 0, 0

    @classmethod
    def add(cls, storage):
        if id(storage) not in cls.sizes:
            weakref.finalize(storage, cls.free, id(storage))
        cls.now += storage.nbytes() - cls.sizes.get(id(storage), 0)
        cls.sizes[id(storage)], cls.peak = storage.nbytes(), max(cls.peak, cls.now)

    @classmethod
    def free(cls, key):
        cls.now -= cls.sizes.pop(key)
