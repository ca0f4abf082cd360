// Chooses among the instruction sets at run time.
#include "variants.h"

namespace ctfast {

namespace baseline {
extern const Variant variant;
}
namespace avx2 {
extern const Variant variant;
}
namespace avx512 {
extern const Variant variant;
}

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> found;
#ifdef CTFAST_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef CTFAST_EMULATE_AVX512
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
#endif
  if (has_avx512) found.push_back(&avx512::variant);
  if (has_avx2) found.push_back(&avx2::variant);
#endif
  found.push_back(&baseline::variant);
  return found;
}

}  // namespace ctfast
