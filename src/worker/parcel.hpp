// Bytes that one process leaves in shared memory for another.
#pragma once

#include "pg/server.hpp"

namespace trickle::worker {

/// Zero for none.
using Parcel = uint64;

/// Call only while the library is being preloaded.
void request_parcel_memory();

Parcel pack(std::string_view bytes);
/// Frees it, and returns a copy.
std::string_view unpack(Parcel parcel);
void discard(Parcel parcel);

} // namespace trickle::worker
