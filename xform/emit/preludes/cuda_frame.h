// How NVRTC spells a function.

#define XF_METHOD __device__ __forceinline__

#define XF_DEVICE XF_METHOD

#define XF_OUTLINED inline __device__ __noinline__

#define XF_TABLE static __device__ const
