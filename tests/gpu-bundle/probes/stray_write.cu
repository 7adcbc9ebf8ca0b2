// Writes past the end of an allocation, which a working compute-sanitizer reports.

__global__ void write_past(int *only) { only[1] = 0; }

int main() {
    int *only = nullptr;
    if (cudaMalloc(&only, sizeof(int)) != cudaSuccess) return 1;
    write_past<<<1, 1>>>(only);
    return cudaDeviceSynchronize();
}
