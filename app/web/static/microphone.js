// The microphone, and its sound as the realtime protocol takes it.

const RATE = 24000;
const PIECE_MS = 40;
const KEPT_PIECES = 300_000 / PIECE_MS; // The server ends a turn before it is this long.

export async function openMicrophone(audio = true) {
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS. Attach a file instead.");
  return navigator.mediaDevices.getUserMedia({ audio });
}

export class LiveMicrophone {
  #stream = null;
  #context = null;
  #pieces = [];
  #dropped = 0;

  /** `heard` is given each piece, in base64. `lost` is called if the device goes. */
  async open(heard, lost) {
    const context = (this.#context = new AudioContext());
    // It is missing wherever the microphone is, which then says why.
    await context.audioWorklet?.addModule(new URL("microphone-worklet.js", import.meta.url));
    if (!this.#context) return;
    // "all" covers the system's voices too. A browser that does not know it takes it for true.
    // Automatic gain and noise suppression make the room's noise swell and fade, which the server would take for speech.
    this.#stream = await openMicrophone({ echoCancellation: "all", autoGainControl: false, noiseSuppression: false });
    this.#stream.getTracks()[0].onended = lost;
    const processorOptions = { rate: RATE, pieceLength: (RATE * PIECE_MS) / 1000 };
    const pcm = new AudioWorkletNode(context, "pcm", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit", processorOptions });
    pcm.port.onmessage = ({ data }) => {
      if (this.#pieces.push(data) > KEPT_PIECES) {
        this.#pieces.shift();
        this.#dropped++;
      }
      heard(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
    };
    context.createMediaStreamSource(this.#stream).connect(pcm);
  }

  close() {
    this.#stream?.getTracks().forEach((track) => track.stop());
    this.#context?.close();
    this.#stream = this.#context = null;
  }

  /** A WAV file of the sound between two times, which count from its opening. */
  clip(fromMs, toMs = Infinity) {
    const pieces = this.#pieces.slice(...[fromMs, toMs].map((ms) => Math.max(0, Math.floor(ms / PIECE_MS) - this.#dropped)));
    const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
    const [long, short] = [Uint32Array, Uint16Array].map((type) => (...values) => type.from(values));
    const header = ["RIFF", long(36 + bytes), "WAVEfmt ", long(16), short(1, 1), long(RATE, 2 * RATE), short(2, 16), "data", long(bytes)];
    return new Blob([...header, ...pieces], { type: "audio/wav" });
  }
}
