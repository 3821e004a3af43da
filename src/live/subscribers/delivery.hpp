// The events that follow a resume token.
#pragma once

#include "live/subscribers/subscriber.hpp"
#include "live/worker/signals.hpp"

namespace trickle::live {

/// A row of trickle.live_events(), with its JSON as text. A view with no data is null.
struct Delivery {
    int64 sequence;
    const char *event;
    std::string_view key;
    std::optional<int> row_index;
    std::string_view data;
    bool is_last;
    Datum resume_token;
    /// Only with is_last: a snapshot at which the rows are the query's result.
    std::optional<core::Frontier> snapshot = {};
};

struct Deliveries {
    pg::Vector<Delivery> events;
    /// The result whose signal tells of more. Zero if the query or its policies have just changed.
    int64 result = 0;
    /// As it was before the events were read.
    uint32 signal = 0;
    worker::Task task = requerier;
    /// After the events, the rows are the query's result at these two snapshots, and at any between them.
    std::optional<core::Frontier> since = {}, through = {};
};

/// Those that are stored now. A subscription that is gone is made again if `may_renew`, and else gives nothing.
/// It finds out whether the rows hold through the snapshot `wanted`.
std::optional<Deliveries> deliver(const Subscriber &subscriber, const TokenSigner &signer, Token token, bool may_renew,
                                  const core::Frontier &wanted);

/// An INITIAL or a RESET with these rows, which the token's place has to be that of.
Delivery whole_result(const Rows &rows, const TokenSigner &signer, Token token, bool has_lapsed);

/// As the type pg_snapshot prints.
const char *snapshot_text(const core::Frontier &frontier);

} // namespace trickle::live
