// The events that follow a resume token.
#pragma once

#include "live/subscribers/subscriber.hpp"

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
};

struct Deliveries {
    pg::Vector<Delivery> events;
    /// The result whose signal tells of more. Zero if the query or its policies have just changed.
    int64 result = 0;
    /// As it was before the events were read.
    uint32 signal = 0;
};

/// Those that are stored now. A subscription that is gone is made again if `may_renew`, and else gives nothing.
std::optional<Deliveries> deliver(const Subscriber &subscriber, const TokenSigner &signer, Token token, bool may_renew);

} // namespace trickle::live
