// Reading the documents of an index.
#pragma once

#include "destinations/opensearch/http.hpp"

namespace trickle::destination::opensearch {

/// Makes what has been written searchable. `index` is as in a path.
void refresh(Http &http, const std::string &index);

// Each of these throws unless every shard has answered.

bool has_documents(Http &http, const std::string &index);

/// It is for a small index, and gives at most 10,000 hits.
Response search_all(Http &http, const std::string &index);

/// Passes each document to the host, byte for byte as it was written.
void scan_index(const Host &host, Http &http, const std::string &index);
void look_up_documents(const Host &host, Http &http, const std::string &index, std::span<const TrickleRecord> keys);

/// As list_keys() in trickle_destination.h.
std::string list_ids(const Host &host, Http &http, const std::string &index, const std::string &cursor);

} // namespace trickle::destination::opensearch
