// The kernels' bits must not depend on torch.set_flush_denormal, which is a setting of each thread.
#pragma once

#include <cstdint>

namespace fewbits {

// Sets whether this thread flushes subnormals to zero, until the end of the scope.
class FlushMode {
 public:
  using Bits = std::uint64_t;
  static constexpr Bits kKeepSubnormals = 0;
#if defined(__x86_64__)
  static constexpr Bits kFlush = 0x8040;  // MXCSR's FTZ and DAZ
#else
  static constexpr Bits kFlush = 1 << 24;  // FPCR's FZ
#endif

  explicit FlushMode(Bits mode) : previous(exchange(mode)) {}
  FlushMode(const FlushMode&) = delete;
  ~FlushMode() { exchange(previous); }

  const Bits previous;

 private:
  static Bits exchange([[maybe_unused]] Bits mode) {
#if defined(__x86_64__)
    const Bits control = __builtin_ia32_stmxcsr();
    if ((control & kFlush) != mode) __builtin_ia32_ldmxcsr(unsigned((control & ~kFlush) | mode));
    return control & kFlush;
#elif defined(__aarch64__)
    Bits control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    if ((control & kFlush) != mode)
      asm volatile("msr fpcr, %0" : : "r"((control & ~kFlush) | mode));
    return control & kFlush;
#else
    return kKeepSubnormals;  // torch cannot flush them here
#endif
  }
};

// What the thread's mode was before its current call.
extern thread_local FlushMode::Bits callers_flush_mode;

}  // namespace fewbits
