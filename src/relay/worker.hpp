// The relay: the process that puts the transactions of a database's streams in order.
#pragma once

#include "scheduler/service.hpp"

namespace trickle::relay {

void install();

/// Raises unless this server can run one.
void require_relay();
void summon_at_commit(const scheduler::Service &service);
void summon_relay_at_commit(bool with_transformer = false);

/// Gives it a moment to order what has been committed so far.
void await_relay();

/// Counts the rounds in which it has given out positions.
uint64 news_count();
void await_news(uint64 known_count, core::Microseconds deadline);

} // namespace trickle::relay
