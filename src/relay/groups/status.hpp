// What the views show of a group beyond its rows in the control tables.
#pragma once

#include "feed/consumers/consumer.hpp"

namespace trickle::relay {

/// A feed::ConsumerMethods::report.
pg::Vector<feed::Report> report_group(const feed::Consumer &consumer);

} // namespace trickle::relay
