// The relay: the task that puts the transactions of a database's streams in order.
#pragma once

#include "worker/task.hpp"
#include "pg/session/locks.hpp"

namespace trickle::relay {

void install();
/// Part of that.
void install_ddl_handlers();

/// Its news is that it has given out positions.
extern const worker::Kind relaying;
/// It runs a database's transformations, a batch of each in turn.
extern const worker::Kind transforming;

/// Raises unless this server can run one.
void require_relay();
void summon_relay_at_commit(bool with_transformer = false);

/// Gives it a moment to order what has been committed so far.
void await_relay();

bool ask_relay(pg::Lock request, Oid stream, bool (*is_done)(void *), void *argument);

/// Asks the relay for what that lock stands for, until `is_done()`. Returns false if that takes ten seconds.
template <class IsDone>
bool ask_relay(pg::Lock request, Oid stream, IsDone is_done) {
    return ask_relay(
        request, stream, [](void *argument) { return (*static_cast<IsDone *>(argument))(); }, &is_done);
}
/// For the relay.
bool is_asked(pg::Lock request, Oid stream);

/// Counts the rounds in which it has given out positions.
uint64 news_count();
void await_news(uint64 known_count, core::Microseconds deadline);

} // namespace trickle::relay
