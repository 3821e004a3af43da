// Passing batches through a third party's codec on their way to and from storage.
#pragma once

#include "pg/values/values.hpp"
#include "trickle_codec.h"

namespace trickle::feed {

/// trickle.batch_codecs: modules, of which the first encodes and all decode. The first may be "none".
extern char *batch_codecs;
bool check_batch_codecs(char **value, void **, GucSource source);

/// Raises unless the module is a codec.
const TrickleCodec &load_codec(const char *library);

/// These return their argument if there is nothing to do. Otherwise the result is in the current context.
const bytea *encode_batch(const bytea *sealed);
std::string_view decode_batch(std::string_view stored);

} // namespace trickle::feed
