// Chooses an instruction set. This file is compiled without any, so it runs on every processor.
#include <stdexcept>

#include "decoder/program.h"
#include "runtime/api.h"
#include "runtime/subnormals.h"

#if defined(FEWBITS_WITH_AVX2)
#include <cpuid.h>
#elif defined(FEWBITS_WITH_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fewbits {
namespace {

#if defined(FEWBITS_WITH_AVX2)
bool has_avx2() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

bool detect(Isa isa) {
  switch (isa) {
    case Isa::kScalar:
#if defined(FEWBITS_WITH_NEON)
    case Isa::kNeon:
#endif
      return true;
#if defined(FEWBITS_WITH_NEON) && defined(__linux__)
    case Isa::kNeonDot:
      return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(FEWBITS_WITH_NEON) && defined(__ARM_FEATURE_DOTPROD)  // as on every Arm Mac
    case Isa::kNeonDot:
      return true;
#endif
#if defined(FEWBITS_WITH_AVX2)
    case Isa::kAvx2:
      return has_avx2();
#if defined(FEWBITS_EMULATE_AVX512)
    case Isa::kAvx512:
    case Isa::kAvx512Vnni:
    case Isa::kAvx512Bf16:
      return has_avx2();
#else
    case Isa::kAvx512:
      return has_avx2() && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case Isa::kAvx512Vnni:
      return detect(Isa::kAvx512) && __builtin_cpu_supports("avx512vnni") &&
             __builtin_cpu_supports("avx512vbmi");
    case Isa::kAvx512Bf16:
      return detect(Isa::kAvx512Vnni) && __builtin_cpu_supports("avx512bf16");
#endif
#endif
    default:
      return false;
  }
}

}  // namespace

bool supports(Isa isa) {
  // CPUID traps in a virtual machine, so it is asked once.
  static const bool supported[] = {
      detect(Isa::kScalar), detect(Isa::kNeon),       detect(Isa::kNeonDot),   detect(Isa::kAvx2),
      detect(Isa::kAvx512), detect(Isa::kAvx512Vnni), detect(Isa::kAvx512Bf16)};
  return unsigned(isa) < sizeof supported && supported[int(isa)];
}

// For a Call or a decoder::Step, whose namespace holds the entry points.
template <class Work>
static void dispatch(const Work& work) {
  if (!supports(work.isa)) throw std::invalid_argument("this instruction set is not available");
  const FlushMode mode(FlushMode::kKeepSubnormals);
  callers_flush_mode = mode.previous;
#if defined(FEWBITS_WITH_AVX2)
  if (work.isa >= Isa::kAvx512) return run_avx512(work);
  if (work.isa == Isa::kAvx2) return run_avx2(work);
#endif
#if defined(FEWBITS_WITH_NEON)
  if (work.isa >= Isa::kNeon) return run_neon(work);
#endif
  run_scalar(work);
}

void run(const Call& call) { dispatch(call); }

void decoder::run(const Step& step) {
  const i64 vocabulary = static_cast<const Embed*>(step.ops[0].fields)->table.packed.rows;
  for (i64 i = step.begin; i < step.end; ++i) {
    if (step.tokens[i] < 0 || step.tokens[i] >= vocabulary) {
      throw std::out_of_range("decoder: a token is not in the embedding's vocabulary.");
    }
  }
  dispatch(step);
}

}  // namespace fewbits
