// What every kernel file needs to take arrays from Python, check them, and hand arrays back.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace nb = nanobind;
using namespace nb::literals;

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

// Raised in Python as `Malformed`: a length, offset or code that points outside its buffer.
struct Malformed : std::runtime_error {
    using std::runtime_error::runtime_error;
};

[[noreturn, gnu::noinline, gnu::cold]] inline void fail(const char* what) { throw Malformed(what); }

inline void require(bool holds, const char* what) {
    if (!holds) [[unlikely]]
        fail(what);
}

// Whether [start, start + count) lies in [0, size). Negative arguments wrap and so fail.
inline bool fits(u64 start, u64 count, u64 size) { return start <= size && count <= size - start; }

template <class T>
T load(const u8* at) {
    T value;
    std::memcpy(&value, at, sizeof(T));
    return value;
}

// Any C-contiguous buffer, seen as items of T. It must be writable unless T is const.
// The buffer protocol is used directly because it costs a fifth of nb::ndarray per argument.
template <class T>
struct Span {
    T* data = nullptr;
    size_t size = 0;
    T& operator[](size_t i) const { return data[i]; }
    T* begin() const { return data; }
    T* end() const { return data + size; }
};

namespace nanobind::detail {
template <class T>
struct type_caster<Span<T>> {
    NB_TYPE_CASTER(Span<T>, const_name("Buffer"))
    Py_buffer view{};

    ~type_caster() { PyBuffer_Release(&view); }

    bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
        if (PyObject_GetBuffer(source.ptr(), &view, std::is_const_v<T> ? PyBUF_SIMPLE : PyBUF_WRITABLE)) {
            PyErr_Clear();
            view.obj = nullptr;
            return false;
        }
        value = {static_cast<T*>(view.buf), size_t(view.len) / sizeof(T)};
        // An int32 array passed for int64 is a bug in the caller; bytes and records are taken as they are.
        bool same_items = sizeof(T) == 1 || !std::is_arithmetic_v<T> || view.itemsize == sizeof(T);
        bool aligned = view.len == 0 || reinterpret_cast<uintptr_t>(view.buf) % alignof(T) == 0;
        return same_items && aligned && view.len % sizeof(T) == 0;
    }
};
}  // namespace nanobind::detail

// A result whose length is not known beforehand; Python wraps it with np.frombuffer.
template <class T>
nb::bytes as_bytes(const std::vector<T>& items) {
    return nb::bytes(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
}

// Each file adds its functions to the module with `KERNELS(m) { m.def(...); }`.
// Name every argument there, and declare the function in _arraystore_kernels.pyi.
using Registration = void (*)(nb::module_&);
std::vector<Registration>& registrations();
#define KERNELS(m)                                                                    \
    static void define_kernels(nb::module_&);                                         \
    static const bool registered = (registrations().push_back(define_kernels), true); \
    static void define_kernels(nb::module_& m)
