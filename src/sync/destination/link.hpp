// A connection to a destination: the server's side of trickle_destination.h.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "sync/destination/bookmark.hpp"
#include "sync/destination/endpoint.hpp"
#include "sync/mapping/target.hpp"

namespace trickle::sync {

struct Rejection {
    std::size_t record;
    const char *message;
    /// If a foreign key is the cause, the table whose target it refers to.
    Oid referenced = InvalidOid;
};

/// A destination's failure raises TK050, and a checkpoint other than the one expected TK052. After either, the link is
/// of no more use.
class Link {
  public:
    struct Request {
        const char *sync;
        int64 generation;
        bool is_staged;
        uint32 format;
        int timeout;
        bool may_replace = false;
        bool may_alter = false;
        pg::Vector<Oid> left_out = {};
        const char *id = "";
    };

    /// It connects in read_checkpoint(), and disconnects when the current context goes. The arguments must last as
    /// long. Only this needs a transaction.
    static Link *make(const Endpoint &endpoint, const Request &request, const Targets &targets);

    const Endpoint &endpoint() const { return endpoint_; }
    /// Whether that is in this database, since the module cannot store it.
    bool keeps_checkpoint() const { return endpoint_.module->read_checkpoint == nullptr; }
    Oid table_of(uint32 target) const;
    /// How long the module has asked to be left alone after its failure.
    core::Microseconds delay() const { return delay_ * core::millisecond; }

    /// Returns whether the targets are intact. If no answer comes, it asks now and then whether to give up early.
    bool read_checkpoint(Bookmark::Text &checkpoint, bool (*is_wanted_elsewhere)() = nullptr);
    /// The tables whose targets that has found gone. Empty also if the module cannot say which they are.
    pg::Vector<Oid> lost_tables() const { return lost_tables_; }
    /// Empty if the module cannot say.
    std::optional<TrickleOccupancy> inspect(uint32 target);
    void claim(const TrickleClaim &claim);
    void swap(const char *expected);
    void raise_fenced() const;
    /// For a worker: has its task's first note say since when a call has been under way.
    void publish_calls() { publishes_ = true; }
    /// The latest that a write has given, once. Null if there is none.
    const char *take_warning() { return std::exchange(warning_, nullptr); }

    /// Returns the records that kept the batch from being written. `meanwhile()` may be called while it is on its way.
    template <class Work>
    pg::Vector<Rejection> write(const TrickleBatch &batch, Work meanwhile) {
        visitor_ = {[](void *work, const TrickleRecord *) { (*static_cast<Work *>(work))(); }, &meanwhile};
        return write_with_visitor(batch);
    }
    pg::Vector<Rejection> write(const TrickleBatch &batch) {
        return write(batch, [] {});
    }

    /// These three call `visit(record)` for what they find.
    template <class Visit>
    void scan(uint32 target, Visit visit) {
        read(visit, [&] { return endpoint_.module->scan(connection_, target); });
    }
    /// Whether the module has the other two.
    bool reads_in_pieces() const {
        return endpoint_.module->version >= 2 && endpoint_.module->look_up && endpoint_.module->list_keys;
    }
    template <class Visit>
    void look_up(uint32 target, std::span<const TrickleRecord> keys, Visit visit) {
        read(visit, [&] { return endpoint_.module->look_up(connection_, target, keys.data(), keys.size()); });
    }
    /// Returns where to go on, which is empty at the start and at the end.
    template <class Visit>
    const char *list_keys(uint32 target, const char *cursor, Visit visit) {
        Bookmark::Text text = {};
        strlcpy(text.data(), cursor, text.size());
        read(visit, [&] { return endpoint_.module->list_keys(connection_, target, text.data()); });
        return pnstrdup(text.data(), text.size() - 1);
    }

  private:
    struct Visitor {
        void (*visit)(void *argument, const TrickleRecord *row);
        void *argument;
    };

    static Link &of(TrickleHost *host) { return *reinterpret_cast<Link *>(host); }
    static TrickleHost make_host();
    void look_around() const;
    void reject(Rejection rejection);
    const char *const *labels_of(uint32 target, std::size_t column) const;
    Bookmark::Text swap_kept_checkpoint(const char *expected, const char *next) const;
    int32 wait(int32 socket, int32 events, int32 milliseconds);
    pg::Vector<Rejection> write_with_visitor(const TrickleBatch &batch);

    /// Runs the server's code for the module, which no error may pass through. Returns false once there has been one.
    template <class Work>
    bool guard(Work work);
    void enter();
    int32 leave(int32 status);
    template <class Call>
    int32 call(Call into_module) {
        enter();
        return leave(into_module());
    }
    template <class Visit, class Call>
    void read(Visit &visit, Call into_module) {
        visitor_ = {[](void *work, const TrickleRecord *row) { (*static_cast<Visit *>(work))(*row); }, &visit};
        call(into_module);
    }

    /// First, so that the module's pointer to it is one to this.
    TrickleHost host_;
    Endpoint endpoint_;
    TrickleSync sync_;
    Targets targets_;
    bool publishes_;
    const char *warning_;
    void *connection_;
    MemoryContextCallback on_reset_;
    sigset_t usual_signals_;
    Visitor visitor_;
    int32 delay_;

    // Of the call at hand.
    core::Microseconds entered_at_;
    bool (*is_wanted_elsewhere_)();
    ErrorData *error_;
    const char *failure_;
    std::size_t record_count_;
    pg::Vector<Rejection> rejections_;
    pg::Vector<Oid> lost_tables_;
};

} // namespace trickle::sync
