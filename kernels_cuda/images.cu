// Finds the images of locations beyond walls and periods. gpukde/backend/protocol.py describes the arguments.
#include "common.cuh"

KERNEL kde_near_images(const double* x, i64 d, const int* among, i64 n, const double* image, i64 joined,
                       const double* room, int* rows, int* count) {
  const i64 index = thread_index(), row = index < n && among ? among[index] : index;
  double squares = 0;
  for (i64 k = 0; index < n && k < d; k++) {
    const double y = image[k] * x[row * d + k] + image[d + k];
    const double gap = fmax(fmax(y - image[3 * d + k], image[2 * d + k] - y), 0.0) * image[4 * d + k];
    squares = joined ? squares + gap * gap : fmax(squares, gap * gap);
  }
  append(index < n && squares < room[row], (int)row, rows, count);
}
