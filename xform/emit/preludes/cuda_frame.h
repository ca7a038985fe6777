// How NVRTC spells a function.

#define XF_METHOD __device__ __forceinline__

#define XF_DEVICE static XF_METHOD

#define XF_OUTLINED static __device__ __noinline__

#define XF_TABLE static __device__ const
