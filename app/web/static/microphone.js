// The microphone, as pieces of 16-bit PCM at the realtime protocol's rate.

const RATE = 24000;
export const PIECE_MS = 40;
export const BYTES_A_SECOND = 2 * RATE;

const ADVICE = new Map([
  ["NotAllowedError", "This page may not use the microphone. Allow it in the site's settings, beside the address, and try again."],
  ["NotFoundError", "No microphone was found. Connect one, and try again."],
  ["NotReadableError", "The microphone cannot be opened. Close any other program that uses it, and try again."],
]);

export class Microphone {
  #stream = null;
  #context = null;
  #closed = false;

  /** `heard` is given each piece. `lost` is given the reason if it cannot be opened, or if the device goes. */
  async open(constraints, heard, lost) {
    if (!navigator.mediaDevices) return lost("Browsers allow the microphone only on localhost or over HTTPS. Attach a file instead.");
    try {
      const context = (this.#context = new AudioContext());
      await context.audioWorklet.addModule(new URL("microphone-worklet.js", import.meta.url));
      if (this.#closed) return;
      this.#stream = await navigator.mediaDevices.getUserMedia({ audio: constraints });
      if (this.#closed) return this.close();
      this.#stream.getTracks()[0].onended = () => lost("The microphone was disconnected.");
      const processorOptions = { rate: RATE, pieceLength: (RATE * PIECE_MS) / 1000 };
      const pcm = new AudioWorkletNode(context, "pcm", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit", processorOptions });
      pcm.port.onmessage = ({ data }) => this.#closed || heard(data);
      context.createMediaStreamSource(this.#stream).connect(pcm);
    } catch (error) {
      if (!this.#closed) lost(ADVICE.get(error.name) ?? `The microphone cannot be used: ${error.message}`);
    }
  }

  close() {
    this.#closed = true;
    this.#stream?.getTracks().forEach((track) => track.stop());
    this.#context?.close();
    this.#stream = this.#context = null;
  }
}

export function wav(pieces) {
  const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const long = (...values) => Uint32Array.from(values);
  const short = (...values) => Uint16Array.from(values);
  const header = ["RIFF", long(36 + bytes), "WAVEfmt ", long(16), short(1, 1), long(RATE, BYTES_A_SECOND), short(2, 16), "data", long(bytes)];
  return new Blob([...header, ...pieces], { type: "audio/wav" });
}
