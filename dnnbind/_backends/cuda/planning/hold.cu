// Keeps a stream busy, so that the host can queue what is to be timed without gaps.

__device__ int64 now() {
  int64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__global__ void hold(int64 nanoseconds) {
  wait_for_prior_grid();
  for (const int64 start = now(); now() - start < nanoseconds;) {}
}
