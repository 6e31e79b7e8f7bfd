"""The `cuda` back end: kernels compiled by NVRTC at first use and launched through the driver."""
