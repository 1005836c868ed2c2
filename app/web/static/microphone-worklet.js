// On the audio thread: the microphone's samples become pieces of 16-bit PCM at the rate that was asked for.
// Not every browser can give a microphone to an AudioContext of another rate, so the resampling is done here.

class Pcm extends AudioWorkletProcessor {
  #step;
  #piece;
  #length = 0;
  /** Each sample out is the mean of the `step` samples in that it covers. */
  #sum = 0;
  #covered = 0;

  constructor({ processorOptions: { rate, pieceLength } }) {
    super();
    [this.#step, this.#piece] = [sampleRate / rate, new Int16Array(pieceLength)];
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      let rest = 1;
      while (this.#covered + rest >= this.#step) {
        const share = this.#step - this.#covered;
        this.#put((this.#sum + share * sample) / this.#step);
        rest -= share;
        this.#sum = this.#covered = 0;
      }
      this.#sum += rest * sample;
      this.#covered += rest;
    }
    return true;
  }

  #put(sample) {
    this.#piece[this.#length++] = Math.max(-1, Math.min(1, sample)) * 32767;
    if (this.#length < this.#piece.length) return;
    this.port.postMessage(this.#piece);
    this.#length = 0;
  }
}

registerProcessor("pcm", Pcm);
