// Metal's vectors and matrices, over clang's own vectors.
#pragma once

#define INLINE __attribute__((always_inline)) inline

using half = _Float16;
constexpr half operator""h(long double value) { return half(value); }

template <class To, class From> INLINE To as_type(From from) { return __builtin_bit_cast(To, from); }

namespace metal {

using uint = unsigned;

// Keeps a parameter out of a template's deduction, so that a scalar can become a vector.
template <class T> struct Given {
    using Type = T;
};
template <class T> using Same = typename Given<T>::Type;

// clang packs vectors of `bool` into bits, so they take bytes here.
template <class T> struct Lane : Given<T> {};
template <> struct Lane<bool> : Given<unsigned char> {};
template <class T, int N> using Native = typename Lane<T>::Type __attribute__((ext_vector_type(N)));

template <class T, int N> struct Components;
#define COMPONENTS(N, ...)                       \
    template <class T> struct Components<T, N> { \
        union {                                  \
            Native<T, N> all;                    \
            T each[N];                           \
            struct {                             \
                T __VA_ARGS__;                   \
            };                                   \
        };                                       \
    };
COMPONENTS(2, x, y)
COMPONENTS(3, x, y, z)
COMPONENTS(4, x, y, z, w)

template <class T, int N> struct vec : Components<T, N> {
    using Components<T, N>::all;

    vec() = default;
    INLINE vec(T value) { all = value; }
    INLINE vec(T a, T b) { all = {a, b}; }
    INLINE vec(T a, T b, T c) { all = {a, b, c}; }
    INLINE vec(T a, T b, T c, T d) { all = {a, b, c, d}; }
    INLINE vec(vec<T, 2> a, vec<T, 2> b) : vec(a.x, a.y, b.x, b.y) {}
    INLINE vec(vec<T, 2> a, T b, T c) : vec(a.x, a.y, b, c) {}
    INLINE vec(vec<T, 3> a, T b) : vec(a.x, a.y, a.z, b) {}
    INLINE vec(T a, vec<T, 3> b) : vec(a, b.x, b.y, b.z) {}
    template <class U> INLINE explicit vec(vec<U, N> other) { all = __builtin_convertvector(other.all, Native<T, N>); }

    INLINE static vec of(Native<T, N> values) { return as_type<vec>(values); }
    INLINE T& operator[](uint index) { return this->each[index]; }
    INLINE T operator[](uint index) const { return this->each[index]; }

    // A kernel that uses another swizzle does not compile until it is listed.
#define SWIZZLE(name)                                                                     \
    INLINE auto get_##name() const { return vec<T, sizeof #name - 1>::of(all.name); } \
    __declspec(property(get = get_##name)) vec<T, sizeof #name - 1> name;
    SWIZZLE(xx) SWIZZLE(xy) SWIZZLE(xz) SWIZZLE(yx) SWIZZLE(yy) SWIZZLE(yz) SWIZZLE(yw) SWIZZLE(zw)
    SWIZZLE(yzw) SWIZZLE(xxxx) SWIZZLE(yyyy) SWIZZLE(zzzz) SWIZZLE(wwww) SWIZZLE(xxyy)

#define OPERATOR(op) \
    INLINE friend vec operator op(vec a, vec b) { return of(a.all op b.all); }
    OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) OPERATOR(%) OPERATOR(&) OPERATOR(|) OPERATOR(^)
    INLINE friend vec operator-(vec a) { return of(-a.all); }
    INLINE friend vec operator~(vec a) { return of(~a.all); }
    INLINE friend vec operator!(vec a) { return a ^ true; }
    // Metal takes the count modulo the width.
    INLINE friend vec operator<<(vec a, vec<uint, N> count) { return of(a.all << vec(count & 31u).all); }
    INLINE friend vec operator>>(vec a, vec<uint, N> count) { return of(a.all >> vec(count & 31u).all); }

#define COMPARISON(op)                                                                            \
    INLINE friend vec<bool, N> operator op(vec a, vec b) {                                        \
        return vec<bool, N>::of(__builtin_convertvector(-(a.all op b.all), Native<bool, N>)); \
    }
    COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
};

// By columns.
template <class T, int COLUMNS, int ROWS> struct matrix {
    using Column = vec<T, ROWS>;
    Column columns[COLUMNS];

    matrix() = default;
    template <class... Rest> INLINE matrix(Column first, Rest... rest) : columns{first, rest...} {}
    INLINE Column& operator[](uint index) { return columns[index]; }
    INLINE Column operator[](uint index) const { return columns[index]; }

    INLINE friend Column operator*(matrix m, vec<T, COLUMNS> factors) {
        Column sum = T(0);
        for (int i = 0; i < COLUMNS; i++) sum = sum + m[i] * factors[i];
        return sum;
    }
    INLINE friend vec<T, COLUMNS> operator*(Column factors, matrix m) {
        vec<T, COLUMNS> sums = T(0);
        for (int i = 0; i < COLUMNS * ROWS; i++) sums[i / ROWS] += m[i / ROWS][i % ROWS] * factors[i % ROWS];
        return sums;
    }
    template <int WIDTH> INLINE friend matrix<T, WIDTH, ROWS> operator*(matrix m, matrix<T, WIDTH, COLUMNS> right) {
        matrix<T, WIDTH, ROWS> product;
        for (int i = 0; i < WIDTH; i++) product[i] = m * right[i];
        return product;
    }
    INLINE friend matrix operator*(matrix m, T factor) {
        for (int i = 0; i < COLUMNS; i++) m[i] = m[i] * factor;
        return m;
    }
    INLINE friend matrix operator*(T factor, matrix m) { return m * factor; }
    INLINE friend matrix operator+(matrix a, matrix b) {
        for (int i = 0; i < COLUMNS; i++) a[i] = a[i] + b[i];
        return a;
    }
};

#define NAMES(T)                                                                       \
    using T##2 = vec<T, 2>;                                                            \
    using T##3 = vec<T, 3>;                                                            \
    using T##4 = vec<T, 4>;                                                            \
    using T##2x4 = matrix<T, 2, 4>;                                                    \
    using T##3x4 = matrix<T, 3, 4>;                                                    \
    using T##4x2 = matrix<T, 4, 2>;                                                    \
    using T##4x4 = matrix<T, 4, 4>;
NAMES(bool) NAMES(int) NAMES(uint) NAMES(half) NAMES(float)
using packed_char4 = vec<signed char, 4>;
using packed_uchar4 = vec<unsigned char, 4>;

}  // namespace metal
