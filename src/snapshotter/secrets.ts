// Pull secrets while their pulls last. One that a lazy image needs afterwards moves into that image's record.
import { formatReference, parseReference } from "../oci/reference.js";
import type { Credentials } from "../oci/types.js";
import { Queues } from "./queue.js";

/** The namespace in which CRI keeps its images. */
export const CRI_NAMESPACE = "k8s.io";

/** The name under which CRI records an image: in full, and without the tag if it has a digest. */
export function criName(reference: string): string {
  try {
    const parsed = parseReference(reference);
    return formatReference(parsed.digest ? { ...parsed, tag: undefined } : parsed);
  } catch {
    return reference;
  }
}

export class PullSecrets {
  readonly #current = new Map<string, Credentials | undefined>();
  readonly #queues = new Queues();

  /** Pulls of one name take turns, since a Prepare does not say which of them it belongs to. */
  during<T>(name: string, credentials: Credentials | undefined, pull: () => Promise<T>): Promise<T> {
    return this.#queues.run(name, async () => {
      this.#current.set(name, credentials);
      try {
        return await pull();
      } finally {
        this.#current.delete(name);
      }
    });
  }

  isPulling(namespace: string, name: string): boolean {
    return namespace === CRI_NAMESPACE && this.#current.has(name);
  }

  get(namespace: string, name: string): Credentials | undefined {
    return namespace === CRI_NAMESPACE ? this.#current.get(name) : undefined;
  }
}
