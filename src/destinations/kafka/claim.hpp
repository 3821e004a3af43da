// Deciding which sync gets an empty topic, before any of them writes to it.
#pragma once

#include "destinations/kafka/client.hpp"

namespace trickle::destination::kafka {

/// One text for each topic, which the brokers keep as the note on an offset of a consumer group that has no members.
class Register : public Client {
  public:
    Register(const Host &host, const char *group) : Client(host, RD_KAFKA_CONSUMER, group), group_(group) {}

    /// Empty if there is none.
    std::string get(const std::string &topic);
    void set(const std::string &topic, const std::string &text);

  private:
    [[noreturn]] void fail(const std::string &topic, rd_kafka_resp_err_t error) const;

    const char *group_;
};

/// Kafka has no lock and no conditional write. Lamport's splitter needs neither: each sync leaves its name, goes
/// through the door if that is open and shuts it, and wins if the name is still its own. So at most one does, however
/// long any of them stalls.
class Claims {
  public:
    explicit Claims(const Host &host) : host_(host) {}

    /// Returns whether the sync has won the topic, now or earlier.
    bool claim(const std::string &topic);

  private:
    const Host &host_;
    Register name_{host_, "trickle.claim.name"}, door_{host_, "trickle.claim.door"};
};

} // namespace trickle::destination::kafka
