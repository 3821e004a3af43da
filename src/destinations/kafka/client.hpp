// A producer and a reader by librdkafka, whose waits can be cancelled.
#pragma once

#include "destinations/adapter.hpp"

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include <librdkafka/rdkafka.h>

namespace trickle::destination::kafka {

struct Brokers {
    /// host:port, with commas between.
    std::string list;
    bool has_tls = false;

    /// Empty unless the text is kafka:// or kafkas:// and such a list.
    static std::optional<Brokers> parse(std::string_view url);
};

/// Of a message, with its key and framing.
std::size_t max_message_size(const Host &host);

/// Only the properties that this sets reach the library. It has others that run commands and load plug-ins.
class Client {
  public:
    Client(const Client &) = delete;
    ~Client();

    /// Returns once a broker has answered.
    void greet() { describe(nullptr); }
    /// Zero if there is no such topic. A producer's question creates it, where the brokers allow that.
    int count_partitions(const std::string &topic);

  protected:
    /// In milliseconds. The host is to be asked at least once a second.
    static constexpr int glance = 100, longest_call = 1000;

    Client(const Host &host, rd_kafka_type_t type, const char *group = nullptr);

    rd_kafka_t *handle() const { return handle_.get(); }
    rd_kafka_topic_t *topic_named(const std::string &name);
    /// With what the library has last said of its connections.
    std::string explained(rd_kafka_resp_err_t error) const;
    /// Throws if the server wants the call to end, or nothing has come since `since`.
    void check_patience(Clock::time_point since) const;
    void stop_reading() noexcept;

    /// The first message that was not stored, and why.
    struct Loss {
        std::size_t tag;
        rd_kafka_resp_err_t error;
        /// This message or a later one was in a batch that a broker has refused for its size or its content.
        std::optional<rd_kafka_resp_err_t> refusal = {};
        /// The library itself has found this very message too large.
        bool is_certain = false;
    };
    void note_loss(std::size_t tag, rd_kafka_resp_err_t error, bool is_certain = false) noexcept;

    const Host &host_;
    /// What a header of each message says of the sync.
    std::string writer_;
    std::optional<Loss> loss_;
    Clock::time_point reported_at_;
    std::unique_ptr<rd_kafka_queue_t, void (*)(rd_kafka_queue_t *)> queue_{nullptr, rd_kafka_queue_destroy};
    rd_kafka_topic_t *topic_read_ = nullptr;
    int partitions_read_ = 0;

  private:
    using Metadata = std::unique_ptr<const rd_kafka_metadata_t, void (*)(const rd_kafka_metadata_t *)>;

    Metadata describe(rd_kafka_topic_t *topic);
    void note_error(int error, const char *reason) noexcept;
    void close() noexcept;
    static void close_all_at_exit();

    std::unique_ptr<rd_kafka_t, void (*)(rd_kafka_t *)> handle_{nullptr, rd_kafka_destroy};
    std::map<std::string, rd_kafka_topic_t *> topics_;
    char trouble_[512] = "";
    bool is_cut_off_ = false;
};

struct Message {
    /// Either has no data if it is null.
    std::string_view key, value;
    /// By default, where a Java client puts the key.
    std::int32_t partition = RD_KAFKA_PARTITION_UA;
};

class Producer : public Client {
  public:
    using Client::explained;
    using Client::Loss;

    explicit Producer(const Host &host) : Client(host, RD_KAFKA_PRODUCER) {}

    /// Tags may not go down between two flushes. After a loss it sends nothing.
    void send(const std::string &topic, const Message &message, std::size_t tag = 0);
    /// Waits for a report on each message.
    std::optional<Loss> flush();
    /// Then only a new producer can go on.
    bool is_broken() const { return rd_kafka_fatal_error(handle(), nullptr, 0) != RD_KAFKA_RESP_ERR_NO_ERROR; }
};

/// It joins no group, and commits no offset.
class Reader : public Client {
  public:
    explicit Reader(const Host &host) : Client(host, RD_KAFKA_CONSUMER) {}

    /// Shows each message from that offset of each partition to its end, and whether this sync has written it.
    void read(const std::string &topic, std::int64_t offset,
              const std::function<void(const Message &, bool is_own)> &visit);
};

} // namespace trickle::destination::kafka
