from tests.parity import Case, T, matches_torch

CONTIGUOUS = {"skip": "strides", "why": "torch leaves the transformed dimensions innermost in memory"}
REAL, COMPLEX, WINDOW = T(3, 4, 5), T(3, 4, 5, dtype="complex64"), T(6, range=(0.5, 1))
INPUTS = {"fft": COMPLEX, "ifft": REAL, "rfft": REAL, "irfft": COMPLEX, "hfft": COMPLEX, "ihfft": REAL}
SIGNAL_WINDOWS = "bartlett blackman cosine exponential gaussian general_hamming hamming hann kaiser nuttall"

CASES = [
    *[Case(f"fft.{name}", input, norm="forward") for name, input in INPUTS.items()],
    *[Case(f"fft.{name}2", input, **CONTIGUOUS) for name, input in INPUTS.items()],
    *[Case(f"fft.{name}n", input, (2, 7), (2, 0), "ortho", **CONTIGUOUS) for name, input in INPUTS.items()],
    *[Case(f"fft.{name}", REAL) for name in ("fftshift", "ifftshift")],
    *[Case(f"fft.{name}", n, 0.5) for name in ("fftfreq", "rfftfreq") for n in (4, 5)],
    Case("fft.rfft", COMPLEX, raises=TypeError),
    Case("fft.fft", REAL, 0, raises=RuntimeError),
    Case("stft", T(2, 30), 8, 3, 6, WINDOW, return_complex=True),
    Case("stft", T(30), 8, center=False, normalized=True, onesided=False, return_complex=True),
    Case("stft", T(30), 8, raises=RuntimeError),
    Case("istft", T(2, 5, 7, dtype="complex64"), 8, 2, 6, WINDOW, length=11),
    Case("istft", T(8, 7, dtype="complex64"), 8, return_complex=True),
    Case("istft", T(8, 7, dtype="complex64"), 8, window=T(8, dtype="complex64", range=(1, 2)), return_complex=True),
    *[
        Case(f"{name}_window", *args)
        for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
        for args in ((1,), (6,), (6, False))
    ],
    *[Case(f"signal.windows.{name}", 6, sym=sym) for name in SIGNAL_WINDOWS.split() for sym in (False, True)],
    Case("signal.windows.hann", -1, raises=ValueError),
]
test_matches_torch = matches_torch(CASES)
