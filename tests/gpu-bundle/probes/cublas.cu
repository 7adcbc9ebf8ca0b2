// Compiles and links only where cuBLAS is installed. It is never run.

#include <cublas_v2.h>

int main() {
    cublasHandle_t handle;
    return cublasCreate(&handle);
}
