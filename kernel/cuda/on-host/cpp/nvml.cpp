// NVML. GPU n uses n of 80 GiB, is n% busy, draws n + 0.5 W and has no thermometer.

#include <cstring>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
using Gpu = unsigned long;

struct Memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

extern "C" {
int nvmlInit_v2() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu* gpu) {
    for (*gpu = 0; *gpu < 8; ++*gpu) {
        char own[] = "GPU-a#a#a#a#-a#a#-a#a#-a#a#-a#a#a#a#a#a#";
        for (char& digit : own) digit = digit == '#' ? '0' + *gpu : digit;
        if (strcmp(uuid, own) == 0) return SUCCESS;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, Memory* memory) {
    return memory->used = gpu << 30, memory->free = (80 - gpu) << 30, SUCCESS;
}
int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned* percent) { return *percent = gpu, SUCCESS; }
int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned* milliwatts) { return *milliwatts = gpu * 1000 + 500, SUCCESS; }
int nvmlDeviceGetTemperature(Gpu, int, unsigned*) { return NOT_SUPPORTED; }
}
