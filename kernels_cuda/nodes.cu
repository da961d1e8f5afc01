// The lattice method's work on nodes and cells, which is the same for every spline.
#include "mesh.cuh"
#include "totals.cuh"

// Moves the copies into the lattice, by Kahan's sum if there is a `carry`.
KERNEL kde_add_copies(double* copies, i64 count, i64 nodes, double* lattice, double* carry) {
  const i64 node = thread_index();
  if (node >= nodes) return;
  double total = lattice[node], remainder = carry ? carry[node] : 0;
  for (i64 copy = 0; copy < count; copy++) {
    remainder = add_exactly(total, copies[copy * nodes + node] + remainder);
    copies[copy * nodes + node] = 0;
  }
  lattice[node] = total;
  if (carry) carry[node] = remainder;
}

KERNEL kde_certify(const double* values, const double* uppers, i64 m, double tolerance, double rounding, double floor,
                   double share, double shift, i64 is_signed, const double* own, int* failed, const int* rows,
                   double sign, double* sums, double* shifts, int* failures, int* count) {
  const i64 index = thread_index();
  bool fails = false;
  if (index < m) {
    const i64 row = rows ? rows[index] : index;
    const double whole = is_signed ? values[index] : fmax(values[index], 0.0), value = whole - (own ? own[index] : 0);
    double excess = -INFINITE;
    if (uppers) excess = is_signed ? uppers[index] : fabs(uppers[index] - whole) + rounding * whole - tolerance * value;
    if (excess > floor && share > 0 && sums[row] != 0) excess -= share * fabs(sums[row]) * exp2(shift - shifts[row]);
    fails = !(excess <= floor) || (failed && failed[index]);
    if (fails && failed) failed[index] = 1;
    if (!fails) {
      Total total = {sums[row], 0, shifts[row]};
      total.add(sign * (is_signed ? value : fmax(value, 0.0)), shift);
      sums[row] = total.sum + total.remainder, shifts[row] = total.shift;
    }
  }
  append(fails, (int)index, failures, count);
}

KERNEL kde_find_cells(const double* x, i64 n, i64 d, const double* mesh, int* cells) {
  const i64 row = thread_index();
  if (row < n) cells[row] = cell_of(x + row * d, mesh, d);
}

KERNEL kde_weigh_cells(const int* cells, const double* w, i64 n, double scale, i64 copies, i64 size, double* masses) {
  const i64 row = thread_index();
  if (row < n) atomicAdd(masses + blockIdx.x % copies * size + cells[row], w ? fmax(fabs(w[row]) * scale, 1e-300) : 1);
}

KERNEL kde_select_cells(const int* cells, i64 n, const unsigned char* wanted, int* rows, int* count) {
  const i64 row = thread_index();
  append(row < n && wanted[cells[row]], (int)row, rows, count);
}
