#include "relay/delivery/writer.hpp"

namespace trickle::relay {

void ChangeWriter::release(bool is_last) {
    if (!held_ || is_full_)
        return;
    Change &change = *held_;
    change[Change::is_last] = BoolGetDatum(is_last);
    last_position_ = change.number(Change::position);
    place_ = {last_position_, is_last ? Place::whole : change.number(Change::ordinal)};
    rows_++;
    is_full_ = !pg::in_context(holding_, [&] { return sink_.take(sink_.argument, change); });
    held_.reset();
}

void ChangeWriter::end_transaction(int64 position) {
    if (is_full_)
        return;
    release(true);
    place_ = {position};
}

} // namespace trickle::relay
