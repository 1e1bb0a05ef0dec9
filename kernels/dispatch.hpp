// Run-time choice of instruction set. `vectorized(f)` compiles the lambda f once for each set.
// It is passed by value: behind a reference, any store might change its captures, and no loop would
// vectorize.
#pragma once

enum class Isa { portable, avx2, avx512 };

extern Isa active_isa;

#if defined(__x86_64__)
template <class F>
[[gnu::target("avx2,fma,bmi2,f16c"), gnu::flatten]] void run_avx2(F loop) {
    loop();
}
template <class F>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi2,f16c"), gnu::flatten]] void run_avx512(
    F loop) {
    loop();
}
#endif

template <class F>
void vectorized(F loop) {
#if defined(__x86_64__)
    if (active_isa == Isa::avx512) return run_avx512(loop);
    if (active_isa == Isa::avx2) return run_avx2(loop);
#endif
    loop();
}
