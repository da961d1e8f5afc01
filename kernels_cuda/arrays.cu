// Moves values between callers' arrays and buffers.
#include "common.cuh"

// `layout` holds a length and a stride in bytes for each axis.
INLINE i64 byte_offset(i64 position, const i64* layout, i64 axes) {
  i64 offset = 0;
  for (i64 axis = axes - 1; axis > 0; axis--) {
    offset += position % layout[2 * axis] * layout[2 * axis + 1];
    position /= layout[2 * axis];
  }
  return offset + position * layout[1];
}

INLINE double from_half(unsigned bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const double size = exponent == 31 ? INFINITE - (mantissa ? INFINITE : 0)
                      : exponent     ? ldexp(1024.0 + mantissa, exponent - 25)
                                     : ldexp((double)mantissa, -24);
  return bits >> 15 ? -size : size;
}

// `kind` and `size` are those of the NumPy dtype.
KERNEL kde_read(const unsigned char* array, const i64* layout, i64 axes, i64 kind, i64 size, i64 start, i64 count,
                double* values) {
  const i64 i = thread_index();
  if (i >= count) return;
  const unsigned char* at = array + byte_offset(start + i, layout, axes);
  if (kind == 'f')
    values[i] = size == 8   ? *(const double*)at
                : size == 4 ? to_double(*(const float*)at)
                            : from_half(*(const unsigned short*)at);
  else if (kind == 'i')
    values[i] = size == 8   ? *(const i64*)at
                : size == 4 ? *(const int*)at
                : size == 2 ? *(const short*)at
                            : *(const signed char*)at;
  else
    values[i] = size == 8   ? *(const unsigned long long*)at
                : size == 4 ? *(const unsigned*)at
                : size == 2 ? *(const unsigned short*)at
                            : *at;
}

KERNEL kde_write(unsigned char* array, const i64* layout, i64 axes, i64 size, i64 start, i64 count,
                 const double* values) {
  const i64 i = thread_index();
  if (i >= count) return;
  unsigned char* at = array + byte_offset(start + i, layout, axes);
  if (size == 8)
    *(double*)at = values[i];
  else
    *(float*)at = to_float(values[i]);
}

// Rows of any type, as `width` words each.
KERNEL kde_take(const int* source, i64 width, const int* rows, i64 count, int* taken) {
  const i64 i = thread_index();
  if (i < count * width) taken[i] = source[rows[i / width] * width + i % width];
}

// `values` joins a grid's axes, and `layout` holds their lengths and then their columns.
KERNEL kde_expand(const double* values, const i64* layout, i64 d, i64 origin, const int* nodes, i64 count, double* x) {
  const i64 row = thread_index();
  if (row >= count) return;
  i64 node = origin + (nodes ? nodes[row] : row), end = 0;
  for (i64 axis = 0; axis < d; axis++) end += layout[axis];
  for (i64 axis = d - 1; axis >= 0; axis--) {
    end -= layout[axis];
    x[row * d + layout[d + axis]] = values[end + node % layout[axis]];
    node /= layout[axis];
  }
}
