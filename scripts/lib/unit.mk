# Builds the unit tests in the current folder. No server header is on the include path, so src/core cannot use one.
FOLDERS = src/core test/unit
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
CPPFLAGS := $(shell $(ROOT)/scripts/make-variable PG_CPPFLAGS) -D_GLIBCXX_ASSERTIONS
CXXFLAGS := $(shell $(ROOT)/scripts/make-variable PG_CXXFLAGS) $(SANITIZERS) -g1 -Wall

unit-tests: $(FOLDERS:%=%.o) stream_queue.o
	$(CXX) $(SANITIZERS) -o $@ $^ -lgmock -lgtest -lgtest_main -pthread

# This part of the HTTP server needs none of its libraries.
stream_queue.o: $(ROOT)/src/control/http/stream_queue.cpp
	$(CXX) $(CXXFLAGS) $(CPPFLAGS) -c -o $@ $<
-include stream_queue.d

include $(ROOT)/scripts/lib/folders.mk
$(foreach folder,$(FOLDERS),$(eval $(call folder_rule,$(folder))))
