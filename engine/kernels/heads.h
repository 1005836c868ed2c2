// What both attention operators do to one head. Their first inputs are the same:
//
//   q [queries, heads * size], k and v [tokens, KV heads * size]?
//   cos and sin [tokens, size / 2]?    the rotation of q and k
//   a gain [size]? for each of q, k and v, with which its heads are RMS-normed first
#pragma once
#include "operators.h"

enum { Q, K, V, COS, SIN, GAINS, HEAD_INPUTS = GAINS + 3 };

// Returns an error message, or null.
const char *check_heads(const Call *call);

// Applies the RMS norm, q's scale and RoPE to the head at offset `from` of q, k or v. `token` is the row of cos and
// sin.
void prepare_head(const Call *call, int which, int64_t from, int64_t token, float *restrict y);
