// How clang and hiprtc spell a function, with no header.

#define XF_METHOD __attribute__((device, always_inline)) inline

#define XF_DEVICE static XF_METHOD

#define XF_OUTLINED static __attribute__((device, noinline))

#define XF_TABLE static __attribute__((device)) const
