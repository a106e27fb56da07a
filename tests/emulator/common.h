// What every kernel of ours includes. It is compiled once, since parsing it takes half of a kernel's time.
#include <arithmetic.cuh>
#include <vectors.cuh>
