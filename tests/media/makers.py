"""Pictures, sounds and videos of the kinds that the pocket model knows, in the formats that people send."""

import base64
import io
import struct
from fractions import Fraction

import av
import numpy as np
import soundfile
from PIL import Image

COLORS = {"red": (220, 30, 30), "green": (30, 180, 50), "blue": (30, 60, 220), "white": (255, 255, 255)}
LOW, MIDDLE, HIGH = 300, 900, 2700
# How a camera stores an upright scene under each EXIF orientation, from the standard's table of rows and columns.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


class Pipe:
    """A file that cannot seek, so a muxer cannot go back to write sizes, a duration or an index."""

    def __init__(self):
        self._file = io.BytesIO()
        self.write, self.getvalue = self._file.write, self._file.getvalue


def uri(data, label="application/octet-stream"):
    return f"data:{label};base64,{base64.b64encode(data).decode()}"


def picture(color="red", band=None, size=(128, 96)):
    width, height = size
    pixels = np.full((height, width, 3), COLORS[color], np.uint8)
    if band == "top":
        pixels[: height // 4] = 0
    elif band == "left":
        pixels[:, : width // 4] = 0
    return pixels


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def saved(image, format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(np.ascontiguousarray(image))
    if format == "HEIC":
        return heic(np.asarray(image))
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def oriented(pixels, orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"lossless": True} if format == "WEBP" else {}
    return saved(STORED[orientation](pixels), format, exif=exif, **options)


def animation(frames, format, milliseconds):
    first, *rest = map(Image.fromarray, frames)
    return saved(first, format, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def heic(pixels, quarter_turns=0):
    """pi-heif only decodes, so this wraps one HEVC frame in HEIF's boxes. Viewers turn it counterclockwise."""
    # With under three frames, x265 leaves its decoding times undefined.
    with av.open(io.BytesIO(video([pixels] * 3, codec="libx265"))) as container:
        stream = container.streams.video[0]
        setup, frame = stream.codec_context.extradata, bytes(next(container.demux(stream)))

    def box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    def head(offset):
        size = box(b"ispe", struct.pack(">III", 0, pixels.shape[1], pixels.shape[0]))
        properties = box(b"ipco", box(b"hvcC", setup), size, box(b"irot", bytes([quarter_turns])))
        return box(b"ftyp", b"heic\0\0\0\0mif1heic") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">IH", 0, 1)),
            box(b"iloc", struct.pack(">IBBHHHHII", 0, 0x44, 0, 1, 1, 0, 1, offset, len(frame))),
            box(b"iinf", struct.pack(">IH", 0, 1), box(b"infe", struct.pack(">IHH4sx", 2 << 24, 1, 0, b"hvc1"))),
            box(b"iprp", properties, box(b"ipma", struct.pack(">IIHB3B", 0, 1, 1, 3, 0x81, 2, 0x83))),
        )

    return head(len(head(0)) + 8) + box(b"mdat", frame)


def tones(*pitches, seconds=1.0, rate=16000):
    """A pitch of 0 is silence."""
    times = np.arange(round(seconds * rate)) / rate
    return np.concatenate([0.3 * np.sin(2 * np.pi * pitch * times) for pitch in pitches]).astype(np.float32)


def wav(samples, rate=16000, subtype="PCM_16", format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def _mux_sound(container, stream, samples, rate):
    packed = np.repeat(samples, stream.layout.nb_channels)[None]
    frame = av.AudioFrame.from_ndarray(packed, "flt", stream.layout.name)
    frame.sample_rate, frame.pts = rate, 0
    container.mux(stream.encode(frame) + stream.encode(None))


def recording(samples, rate, format, codec, layout="mono", pipe=False, options=None):
    file = Pipe() if pipe else io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        _mux_sound(container, container.add_stream(codec, rate, layout=layout), samples, rate)
    return file.getvalue()


def tracks(*sounds):
    """Matroska with a track for each pair of a language tag and samples. The first is the default."""
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("flac", 16000, layout="mono") for _ in sounds]
        for stream, (language, _) in zip(streams, sounds, strict=True):
            stream.metadata["language"] = language
        for stream, (_, samples) in zip(streams, sounds, strict=True):
            _mux_sound(container, stream, samples, 16000)
    return file.getvalue()


_QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime"},
    "libvpx-vp9": {"deadline": "realtime"},
}


def video(
    frames,
    fps=1,
    format="mp4",
    codec="libx264",
    *,
    times=None,
    sound=None,
    rate=48000,
    pipe=False,
    tune=None,
    **options,
):
    """`times` are the frames' own, in seconds. `sound` is at `rate`. `tune` may change the stream before it starts."""
    file = Pipe() if pipe else io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, fps, dict(_QUICK.get(codec, {})), width=width, height=height)
        if times is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        if tune:
            tune(stream)
        if sound is not None:
            track = container.add_stream("libopus" if format == "webm" else "aac", rate, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = number if times is None else round(times[number] * 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound is not None and len(sound):
            _mux_sound(container, track, sound, rate)
    return file.getvalue()


def numbered(count):
    """Frames that spell their own number in sixteen black or white stripes."""
    bits = (np.arange(count)[:, None] >> np.arange(16) & 1).astype(np.uint8) * 255
    return [np.broadcast_to(np.repeat(row, 4)[None, :, None], (32, 64, 3)) for row in bits]


def number_of(image):
    return sum(int(value > 127) << place for place, value in enumerate(np.asarray(image)[16, 2::4, 0]))
