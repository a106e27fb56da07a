// Stands for libcuda. It runs nothing, and keeps what the last launch was given. A context's handle is its device
// plus a multiple of 16, and a function's handle is the number of the context that loaded it.
#include <stdint.h>
#include <string.h>

typedef struct { uint64_t address, sizes[5], pitches[4]; } Map;
typedef struct { unsigned grid[3], block[3], shared_bytes; uint64_t stream; } Config;

uint64_t current, number, launched_in, launched_function, launched_on, loads, refusal;
unsigned grid[3];
Map first_map;
static uint64_t pushed_over;

int cuDeviceGet(int* handle, int ordinal) { *handle = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(uint64_t* context, int handle) { *context = 16 + handle; return 0; }
int cuCtxGetCurrent(uint64_t* context) { *context = current; return 0; }
int cuCtxGetDevice(int* handle) { *handle = current % 16; return current ? 0 : 201; }
int cuCtxGetId(uint64_t context, uint64_t* id) { *id = current < 32 ? current : number; return context || !current; }
int cuCtxPushCurrent_v2(uint64_t context) { pushed_over = current; current = context; return 0; }
int cuCtxPopCurrent_v2(uint64_t* context) { *context = current; current = pushed_over; return 0; }
int cuModuleLoadData(uint64_t* module, const char* image) { ++loads; return refusal ? refusal : cuCtxGetId(0, module); }
int cuModuleGetFunction(uint64_t* function, uint64_t module, const char* name) { *function = module; return 0; }
int cuFuncSetAttribute(uint64_t function, int attribute, int value) { return 0; }
int cuGetErrorName(int status, const char** name) { *name = "A_STATUS"; return 0; }
int cuTensorMapReplaceAddress(Map* map, uint64_t address) { map->address = address; return !current; }

int cuTensorMapEncodeTiled(Map* map, int type, int rank, uint64_t address, uint64_t* sizes, uint64_t* pitches) {
  *map = (Map){address};
  memcpy(map->sizes, sizes, 8 * rank);
  memcpy(map->pitches, pitches, 8 * (rank - 1));
  return !current || address % 16;
}

int cuLaunchKernelEx(Config* config, uint64_t function, Map** parameters, void* extra) {
  launched_in = current, launched_function = function, launched_on = config->stream, first_map = *parameters[0];
  memcpy(grid, config->grid, sizeof grid);
  return 0;
}
