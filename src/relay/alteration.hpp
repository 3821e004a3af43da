// What a table was like when a command had altered it. By the time that the relay looks, it may have been altered
// again.
#pragma once

#include "relay/shape.hpp"

namespace trickle::relay {

/// A row of the table `alteration`.
struct Alteration {
    core::Xid xid;
    Table table;
};

/// For the stream's tables that are among these, as this transaction has left them.
void record_alterations(const Stream &stream, const pg::Vector<Oid> &relations);

/// Removes those of the transactions that the frontier sees, and returns them.
pg::Vector<Alteration> take_alterations(Oid stream, const core::Frontier &frontier);

} // namespace trickle::relay
