// The extension module, and the choice of instruction set.
#include <bit>

#include "binding.hpp"
#include "dispatch.hpp"

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

static Isa best_isa() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
        return Isa::portable;
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Isa::avx512 : Isa::avx2;
#else
    return Isa::portable;
#endif
}

Isa active_isa = best_isa();

std::vector<Registration>& registrations() {
    static std::vector<Registration> all;
    return all;
}

NB_MODULE(_arraystore_kernels, m) {
    nb::exception<Malformed>(m, "Malformed", PyExc_ValueError);
    m.def("best_isa", [] { return int(best_isa()); }, "0 for portable code, 1 for AVX2, 2 for AVX-512.");
    m.def(
        "use_isa",
        [](int isa) {
            require(isa >= 0 && isa <= int(best_isa()), "this processor lacks that instruction set");
            active_isa = Isa(isa);
        },
        "isa"_a);
    for (Registration define : registrations()) define(m);
}
