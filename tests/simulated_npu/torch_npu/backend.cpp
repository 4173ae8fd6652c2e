// What torch 2.9 can't be told from Python: that there is such a device, and how to make a tensor on it.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct NoMemory : c10::Allocator {
  c10::DataPtr allocate(size_t) override { return {nullptr, c10::Device(c10::kPrivateUse1, 0)}; }
  void copy_data(void*, const void*, size_t) const override {}
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::FakeGuardImpl<c10::kPrivateUse1>);

TORCH_LIBRARY(simulated_npu, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("empty", [](std::vector<int64_t> shape, c10::ScalarType dtype) -> at::Tensor {
    static NoMemory allocator;
    return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype, {});
  });
}

// torch 2.9 leaves this to the vendor, whose VariableFallbackKernel.cpp has it.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
